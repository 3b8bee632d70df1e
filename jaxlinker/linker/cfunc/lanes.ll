; Collects the inputs of several native callers for one evaluation. lanes.py explains the scheme,
; and has the same structures for ctypes.

; The place of one caller.
%Lane = type {
  i64,    ; 0 the thread that it belongs to
  ptr,    ; 1 asked: a lock
  ptr,    ; 2 answered: a lock
  ptr,    ; 3 input
  ptr,    ; 4 vector
  double, ; 5 scalar
  i64,    ; 6 status
  i64     ; 7 whether it is part of this turn
}
; The lanes of one C function.
%Group = type {
  i64, ; 0 count
  ptr, ; 1 lanes
  i64, ; 2 how many calls are under way
  i64  ; 3 closed
}

declare i64 @PyThread_get_thread_ident()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Return the lane of this thread, or the first if it has none.
define internal ptr @own_lane(ptr %group) {
entry:
  %me = call i64 @PyThread_get_thread_ident()
  %count = load i64, ptr %group
  %lanes.at = getelementptr %Group, ptr %group, i32 0, i32 1
  %lanes = load ptr, ptr %lanes.at
  br label %look
look:
  %left = phi i64 [ %count, %entry ], [ %i, %look ]
  %i = sub i64 %left, 1
  %lane = getelementptr %Lane, ptr %lanes, i64 %i
  %owner = load i64, ptr %lane
  %mine = icmp eq i64 %owner, %me
  %first = icmp eq i64 %i, 0
  %found = or i1 %mine, %first
  br i1 %found, label %done, label %look
done:
  ret ptr %lane
}

; The C function. Return the lane's status, or CLOSED of function.py.
define i64 @call(ptr %group, ptr %input, i64 %count, ptr %vector, ptr %scalar) {
entry:
  %calls.at = getelementptr %Group, ptr %group, i32 0, i32 2
  atomicrmw add ptr %calls.at, i64 1 seq_cst
  %closed.at = getelementptr %Group, ptr %group, i32 0, i32 3
  %closed = load atomic i64, ptr %closed.at seq_cst, align 8
  %is_open = icmp eq i64 %closed, 0
  br i1 %is_open, label %ask, label %done
ask:
  %lane = call ptr @own_lane(ptr %group)
  %input.at = getelementptr %Lane, ptr %lane, i32 0, i32 3
  store ptr %input, ptr %input.at
  %vector.at = getelementptr %Lane, ptr %lane, i32 0, i32 4
  store ptr %vector, ptr %vector.at
  %asked.at = getelementptr %Lane, ptr %lane, i32 0, i32 1
  %asked = load ptr, ptr %asked.at
  %answered.at = getelementptr %Lane, ptr %lane, i32 0, i32 2
  %answered = load ptr, ptr %answered.at
  call void @PyThread_release_lock(ptr %asked)
  call i32 @PyThread_acquire_lock(ptr %answered, i32 1)
  %after = load %Lane, ptr %lane
  %value = extractvalue %Lane %after, 5
  store double %value, ptr %scalar
  %given = extractvalue %Lane %after, 6
  br label %done
done:
  %status = phi i64 [ -1, %entry ], [ %given, %ask ]
  atomicrmw sub ptr %calls.at, i64 1 seq_cst
  ret i64 %status
}

; Refuse further calls, and return how many are under way.
define i64 @close(ptr %group) {
  %closed.at = getelementptr %Group, ptr %group, i32 0, i32 3
  store atomic i64 1, ptr %closed.at seq_cst, align 8
  %calls.at = getelementptr %Group, ptr %group, i32 0, i32 2
  %calls = load atomic i64, ptr %calls.at seq_cst, align 8
  ret i64 %calls
}

; Wait for the caller of each lane whose last field is `wanted`, for some microseconds. Copy the
; input of each that comes to its row of `inputs`, and mark it. Return how many have come.
define internal i64 @take(ptr %lanes, i64 %count, i64 %size, ptr %inputs, i64 %wanted, i64 %wait) {
entry:
  br label %look
look:
  %i = phi i64 [ 0, %entry ], [ %i.next, %next ]
  %taken = phi i64 [ 0, %entry ], [ %taken.next, %next ]
  %lane = getelementptr %Lane, ptr %lanes, i64 %i
  %present.at = getelementptr %Lane, ptr %lane, i32 0, i32 7
  %was = load i64, ptr %present.at
  %is_wanted = icmp eq i64 %was, %wanted
  br i1 %is_wanted, label %await, label %next
await:
  %asked.at = getelementptr %Lane, ptr %lane, i32 0, i32 1
  %asked = load ptr, ptr %asked.at
  %acquired = call i32 @PyThread_acquire_lock_timed(ptr %asked, i64 %wait, i32 0)
  %came = icmp eq i32 %acquired, 1
  %present = zext i1 %came to i64
  store i64 %present, ptr %present.at
  br i1 %came, label %copy, label %next
copy:
  %input.at = getelementptr %Lane, ptr %lane, i32 0, i32 3
  %input = load ptr, ptr %input.at
  %offset = mul i64 %i, %size
  %row = getelementptr double, ptr %inputs, i64 %offset
  %bytes = shl i64 %size, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %row, ptr %input, i64 %bytes, i1 false)
  br label %next
next:
  %more = phi i64 [ 0, %look ], [ 0, %await ], [ 1, %copy ]
  %taken.next = add i64 %taken, %more
  %i.next = add i64 %i, 1
  %goes_on = icmp ult i64 %i.next, %count
  br i1 %goes_on, label %look, label %done
done:
  ret i64 %taken.next
}

; Wait for the callers of the last turn, and take any others that are there. Return their number.
define i64 @collect(ptr %lanes, i64 %count, i64 %size, ptr %inputs, i64 %wait) {
  %again = call i64 @take(ptr %lanes, i64 %count, i64 %size, ptr %inputs, i64 1, i64 %wait)
  %others = call i64 @take(ptr %lanes, i64 %count, i64 %size, ptr %inputs, i64 0, i64 0)
  %all = add i64 %again, %others
  ret i64 %all
}

; Give each caller of this turn its row of `outputs`: a vector, a scalar, and a status.
define void @answer(ptr %lanes, i64 %count, i64 %size, ptr %outputs) {
entry:
  %width = add i64 %size, 2
  br label %look
look:
  %i = phi i64 [ 0, %entry ], [ %i.next, %next ]
  %lane = getelementptr %Lane, ptr %lanes, i64 %i
  %present.at = getelementptr %Lane, ptr %lane, i32 0, i32 7
  %present = load i64, ptr %present.at
  %is_present = icmp ne i64 %present, 0
  br i1 %is_present, label %give, label %next
give:
  %fields = load %Lane, ptr %lane
  %offset = mul i64 %i, %width
  %row = getelementptr double, ptr %outputs, i64 %offset
  %vector = extractvalue %Lane %fields, 4
  %bytes = shl i64 %size, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %vector, ptr %row, i64 %bytes, i1 false)
  %tail.at = getelementptr double, ptr %row, i64 %size
  %tail = load { double, double }, ptr %tail.at
  %scalar = extractvalue { double, double } %tail, 0
  %scalar.at = getelementptr %Lane, ptr %lane, i32 0, i32 5
  store double %scalar, ptr %scalar.at
  %number = extractvalue { double, double } %tail, 1
  %status = fptosi double %number to i64
  %status.at = getelementptr %Lane, ptr %lane, i32 0, i32 6
  store i64 %status, ptr %status.at
  %answered = extractvalue %Lane %fields, 2
  call void @PyThread_release_lock(ptr %answered)
  br label %next
next:
  %i.next = add i64 %i, 1
  %goes_on = icmp ult i64 %i.next, %count
  br i1 %goes_on, label %look, label %done
done:
  ret void
}
