; Passes inputs from native callers to XLA loops that stay running, and their results back.
; __init__.py explains the scheme, and function.py has the same structures for ctypes.

; Where XLA takes its next input from: the memory, its length, and whether there is an input.
%Next = type { ptr, i64, ptr }
; One running loop.
%Worker = type {
  i64,    ; 0 busy
  i64,    ; 1 launcher: the thread that started the loop, or 0 if there is no stack switch
  i64,    ; 2 switching: whether callers now run the loop themselves, on its thread's stack
  ptr,    ; 3 loop_stack, while the loop is suspended
  ptr,    ; 4 caller_stack, while a caller runs the loop
  ptr,    ; 5 side_stack, on which the loop's own thread waits meanwhile
  ptr,    ; 6 asked: a lock
  ptr,    ; 7 answered: a lock
  ptr,    ; 8 input, or null to end the loop
  ptr,    ; 9 vector: where the caller wants it, or null to drop the results
  double, ; 10 scalar
  i64,    ; 11 status
  { ptr, ptr }, ; 12 move: XLA's interface, and the future that takes the loop to XLA's thread
  i64,    ; 13 count: how many elements of the vector the caller has room for
  %Next,  ; 14 next, while the loop moves
  i64,    ; 15 unanswered: whether the caller has switched back with no results
  [13 x i64] ; Keeps workers out of each other's cache lines.
}
%Pool = type {
  i64, ; 0 count
  ptr, ; 1 workers
  ptr, ; 2 callers: the thread that called each worker last
  i64  ; 3 closed
}

; From xla/ffi/api/c_api.h, whose binary interface is stable.
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }
%Buffers = type { i64, ptr, i64, ptr, ptr }
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, { i64, ptr, i64, ptr, ptr, ptr }, ptr }
%Api = type { i64, ptr, { i64, ptr, i32, i32 }, ptr, [15 x ptr] }
%Extension = type { i64, i32, ptr, ptr }
%Metadata = type { i64, { i64, ptr, i32, i32 }, i32 }

; Python's portable threads and locks, none of which needs the interpreter's lock.
declare i64 @PyThread_get_thread_ident()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal void @copy(ptr %to, ptr %from, i64 %count) {
  %bytes = shl i64 %count, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}

; Suspend the running stack into field `own` of a worker, and resume the one in field `other`.
define internal void @switch(ptr %worker, i64 %own, i64 %other) {
  %save = getelementptr ptr, ptr %worker, i64 %own
  %slot = getelementptr ptr, ptr %worker, i64 %other
  %stack = load ptr, ptr %slot
  call void @swap_stacks(ptr %worker, ptr %save, ptr %stack)
  ret void
}

; Release the lock in field `given` of a worker, and wait for the one in field `awaited`.
define internal void @take_turns(ptr %worker, i64 %given, i64 %awaited) {
  %given.at = getelementptr ptr, ptr %worker, i64 %given
  %awaited.at = getelementptr ptr, ptr %worker, i64 %awaited
  %first = load ptr, ptr %given.at
  %second = load ptr, ptr %awaited.at
  call void @PyThread_release_lock(ptr %first)
  call i32 @PyThread_acquire_lock(ptr %second, i32 1)
  ret void
}

; Where a side stack starts: the loop's thread waits here until it gets its own stack back.
define void @park(ptr %worker) {
entry:
  br label %wait
wait:
  call void @take_turns(ptr %worker, i64 7, i64 6)
  call void @switch(ptr %worker, i64 5, i64 3)
  br label %wait
}

; Give the loop the worker's input, if there is one.
define internal void @send(ptr %worker, %Next %next) {
entry:
  %input.at = getelementptr %Worker, ptr %worker, i32 0, i32 8
  %input = load ptr, ptr %input.at
  %is_there = icmp ne ptr %input, null
  %flag = zext i1 %is_there to i8
  %goes_on = extractvalue %Next %next, 2
  store i8 %flag, ptr %goes_on
  br i1 %is_there, label %copy, label %done
copy:
  %memory = extractvalue %Next %next, 0
  %size = extractvalue %Next %next, 1
  call void @copy(ptr %memory, ptr %input, i64 %size)
  br label %done
done:
  ret void
}

; Call function `number` of XLA's interface, whose arguments are these three or the first of them.
; Return the first, which some functions fill in.
define internal ptr @xla(ptr %api, i64 %number, i64 %bytes, ptr %a, ptr %b, ptr %c) {
  %arguments = alloca { i64, ptr, ptr, ptr, ptr }
  %with.size = insertvalue { i64, ptr, ptr, ptr, ptr } zeroinitializer, i64 %bytes, 0
  %with.a = insertvalue { i64, ptr, ptr, ptr, ptr } %with.size, ptr %a, 2
  %with.b = insertvalue { i64, ptr, ptr, ptr, ptr } %with.a, ptr %b, 3
  %with.c = insertvalue { i64, ptr, ptr, ptr, ptr } %with.b, ptr %c, 4
  store { i64, ptr, ptr, ptr, ptr } %with.c, ptr %arguments
  %function.at = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %number
  %function = load ptr, ptr %function.at
  call ptr %function(ptr %arguments)
  %a.at = getelementptr ptr, ptr %arguments, i64 2
  %a.now = load ptr, ptr %a.at
  ret ptr %a.now
}

; If XLA's thread pool has one thread, make the loop go on there, and return whether it has.
define internal i1 @move_to_xla_thread(ptr %frame, ptr %worker) {
entry:
  %threads.at = alloca i64
  store i64 0, ptr %threads.at
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  call ptr @xla(ptr %api, i64 12, i64 32, ptr %context, ptr %threads.at, ptr null) ; NumThreads
  %threads = load i64, ptr %threads.at
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %move, label %done
move:
  %future = call ptr @xla(ptr %api, i64 13, i64 24, ptr null, ptr null, ptr null) ; Future_Create
  %future.at = getelementptr %Frame, ptr %frame, i32 0, i32 8
  store ptr %future, ptr %future.at
  %move.at = getelementptr %Worker, ptr %worker, i32 0, i32 12
  %with.api = insertvalue { ptr, ptr } poison, ptr %api, 0
  %with.future = insertvalue { ptr, ptr } %with.api, ptr %future, 1
  store { ptr, ptr } %with.future, ptr %move.at
  call ptr @xla(ptr %api, i64 11, i64 40, ptr %context, ptr @arrive, ptr %worker) ; Schedule
  br label %done
done:
  ret i1 %alone
}

; The task on XLA's thread, during which callers switch to the loop's stack. It ends when the loop
; does, by an error too, or when XLA queues an operation for that thread.
define internal void @arrive(ptr %worker) {
entry:
  %owner = call i64 @PyThread_get_thread_ident()
  %switching.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  store i64 1, ptr %switching.at
  call void @switch(ptr %worker, i64 3, i64 5)
  %next.at = getelementptr %Worker, ptr %worker, i32 0, i32 14
  %next = load %Next, ptr %next.at
  call void @send(ptr %worker, %Next %next)
  %move.at = getelementptr %Worker, ptr %worker, i32 0, i32 12
  %move = load { ptr, ptr }, ptr %move.at
  %api = extractvalue { ptr, ptr } %move, 0
  %future = extractvalue { ptr, ptr } %move, 1
  call ptr @xla(ptr %api, i64 14, i64 24, ptr %future, ptr null, ptr null) ; Future_SetAvailable
  %me = call i64 @PyThread_get_thread_ident()
  %on_caller = icmp ne i64 %me, %owner
  br i1 %on_caller, label %switch_back, label %done
switch_back: ; XLA's own code reads thread-local variables, so only its thread may return there.
  %unanswered.at = getelementptr %Worker, ptr %worker, i32 0, i32 15
  store i64 1, ptr %unanswered.at
  call void @switch(ptr %worker, i64 3, i64 4)
  store atomic i64 0, ptr %switching.at release, align 8
  br label %done
done:
  ret void
}

; Return the memory of argument (part 0) or result (part 1) number `i`, and its buffer.
define internal { ptr, ptr } @operand(ptr %frame, i64 %part, i64 %i) {
  %arguments = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %list.at = getelementptr %Buffers, ptr %arguments, i64 %part, i32 4
  %list = load ptr, ptr %list.at
  %buffer.at = getelementptr ptr, ptr %list, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %half = insertvalue { ptr, ptr } poison, ptr %data, 0
  %pair = insertvalue { ptr, ptr } %half, ptr %buffer, 1
  ret { ptr, ptr } %pair
}

define internal ptr @data(ptr %frame, i64 %part, i64 %i) {
  %pair = call { ptr, ptr } @operand(ptr %frame, i64 %part, i64 %i)
  %data = extractvalue { ptr, ptr } %pair, 0
  ret ptr %data
}

define internal i64 @length(ptr %frame, i64 %part, i64 %i) {
  %pair = call { ptr, ptr } @operand(ptr %frame, i64 %part, i64 %i)
  %buffer = extractvalue { ptr, ptr } %pair, 1
  %shape.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 5
  %shape = load ptr, ptr %shape.at
  %length = load i64, ptr %shape
  ret i64 %length
}

; XLA's side: (vector, scalar, status, worker) -> (the next input, whether there is one).
define ptr @exchange(ptr %frame) {
entry:
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %extended.frame, label %work
extended.frame:
  %kind.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %kind = load i32, ptr %kind.at
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %describe, label %work
describe: ; At registration XLA asks for the version of the interface: 0.1, with no traits.
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 0, i32 1 }, ptr %version
  store i32 0, ptr %traits
  ret ptr null
work:
  %worker.at = call ptr @data(ptr %frame, i64 0, i64 3)
  %worker = load ptr, ptr %worker.at
  %memory = call ptr @data(ptr %frame, i64 1, i64 0)
  %size = call i64 @length(ptr %frame, i64 1, i64 0)
  %goes_on = call ptr @data(ptr %frame, i64 1, i64 1)
  %with.memory = insertvalue %Next poison, ptr %memory, 0
  %with.size = insertvalue %Next %with.memory, i64 %size, 1
  %next = insertvalue %Next %with.size, ptr %goes_on, 2
  %vector.at = getelementptr %Worker, ptr %worker, i32 0, i32 9
  %vector = load ptr, ptr %vector.at
  %wanted = icmp ne ptr %vector, null
  br i1 %wanted, label %answer, label %pause
answer:
  %computed = call ptr @data(ptr %frame, i64 0, i64 0)
  %count.at = getelementptr %Worker, ptr %worker, i32 0, i32 13
  %room = load i64, ptr %count.at
  %length = call i64 @length(ptr %frame, i64 0, i64 0)
  %padded = icmp ult i64 %room, %length
  %count = select i1 %padded, i64 %room, i64 %length
  call void @copy(ptr %vector, ptr %computed, i64 %count)
  %scalar = call ptr @data(ptr %frame, i64 0, i64 1)
  %scalar.at = getelementptr %Worker, ptr %worker, i32 0, i32 10
  call void @copy(ptr %scalar.at, ptr %scalar, i64 1)
  %status = call ptr @data(ptr %frame, i64 0, i64 2)
  %status.at = getelementptr %Worker, ptr %worker, i32 0, i32 11
  call void @copy(ptr %status.at, ptr %status, i64 1)
  br label %pause
pause:
  %launcher.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %launcher = load i64, ptr %launcher.at
  %may_switch = icmp ne i64 %launcher, 0
  br i1 %may_switch, label %switches, label %wait
switches: ; XLA goes on with the launcher if a move was over before it came to wait for that.
  %me = call i64 @PyThread_get_thread_ident()
  %off_launcher = icmp ne i64 %me, %launcher
  %switching.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %switching = load i64, ptr %switching.at
  %is_switching = icmp ne i64 %switching, 0
  %on_caller = and i1 %is_switching, %off_launcher
  br i1 %on_caller, label %return, label %move
return:
  call void @switch(ptr %worker, i64 3, i64 4)
  br label %resumed
move:
  %next.at = getelementptr %Worker, ptr %worker, i32 0, i32 14
  store %Next %next, ptr %next.at
  %moves = call i1 @move_to_xla_thread(ptr %frame, ptr %worker)
  br i1 %moves, label %done, label %wait
wait:
  store i64 0, ptr %launcher.at
  call void @take_turns(ptr %worker, i64 7, i64 6)
  br label %resumed
resumed:
  call void @send(ptr %worker, %Next %next)
  br label %done
done:
  ret ptr null
}

define zeroext i1 @try_to_claim(ptr %worker) {
  %was = atomicrmw xchg ptr %worker, i64 1 acquire
  %free = icmp eq i64 %was, 0
  ret i1 %free
}

; Return a free worker, by choice the one whose memory this thread has in its cache, or null once
; the pool is closed.
define internal ptr @claim(ptr %pool) {
entry:
  %me = call i64 @PyThread_get_thread_ident()
  %count = load i64, ptr %pool
  %workers.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %workers = load ptr, ptr %workers.at
  %callers.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %callers = load ptr, ptr %callers.at
  %closed.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  br label %look
look:
  %i = phi i64 [ 0, %entry ], [ %following, %next ]
  %any = phi i1 [ false, %entry ], [ %any.next, %next ]
  %closed = load atomic i64, ptr %closed.at monotonic, align 8
  %is_open = icmp eq i64 %closed, 0
  br i1 %is_open, label %consider, label %none
none:
  ret ptr null
consider:
  %caller.at = getelementptr i64, ptr %callers, i64 %i
  %caller = load atomic i64, ptr %caller.at monotonic, align 8
  %mine = icmp eq i64 %caller, %me
  %unused = icmp eq i64 %caller, 0
  %preferred = or i1 %mine, %unused
  %suits = or i1 %preferred, %any
  br i1 %suits, label %try, label %next
try:
  %worker = getelementptr %Worker, ptr %workers, i64 %i
  %free = call zeroext i1 @try_to_claim(ptr %worker)
  br i1 %free, label %got, label %next
next:
  %after = add i64 %i, 1
  %wraps = icmp eq i64 %after, %count
  %following = select i1 %wraps, i64 0, i64 %after
  %any.next = or i1 %any, %wraps
  br label %look
got:
  br i1 %mine, label %done, label %note
note:
  store atomic i64 %me, ptr %caller.at monotonic, align 8
  br label %done
done:
  ret ptr %worker
}

; The C function. Return the program's status, or CLOSED or BROKEN of function.py.
define i64 @call(ptr %pool, ptr %input, i64 %count, ptr %vector, ptr %scalar) {
entry:
  %worker = call ptr @claim(ptr %pool)
  %is_open = icmp ne ptr %worker, null
  br i1 %is_open, label %send, label %closed
closed:
  ret i64 -1
send:
  %input.at = getelementptr %Worker, ptr %worker, i32 0, i32 8
  %vector.at = getelementptr %Worker, ptr %worker, i32 0, i32 9
  store ptr %input, ptr %input.at
  store ptr %vector, ptr %vector.at
  %count.at = getelementptr %Worker, ptr %worker, i32 0, i32 13
  store i64 %count, ptr %count.at
  %switching.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %switching = load i64, ptr %switching.at
  %is_switching = icmp ne i64 %switching, 0
  br i1 %is_switching, label %resume, label %wake
resume:
  call void @switch(ptr %worker, i64 4, i64 3)
  %unanswered.at = getelementptr %Worker, ptr %worker, i32 0, i32 15
  %unanswered = load i64, ptr %unanswered.at
  store i64 0, ptr %unanswered.at
  %answered = icmp eq i64 %unanswered, 0
  br i1 %answered, label %collect, label %wake
wake:
  call void @take_turns(ptr %worker, i64 6, i64 7)
  br label %collect
collect:
  %scalar.at = getelementptr %Worker, ptr %worker, i32 0, i32 10
  call void @copy(ptr %scalar, ptr %scalar.at, i64 1)
  %status.at = getelementptr %Worker, ptr %worker, i32 0, i32 11
  %status = load i64, ptr %status.at
  store atomic i64 0, ptr %worker release, align 8
  ret i64 %status
}
