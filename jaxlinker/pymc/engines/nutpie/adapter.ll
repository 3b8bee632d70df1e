; nutpie's two C functions, around one with the SIGNATURE of linker/cfunc. adapter.py explains them.

%Adapter = type {
  ptr, ; 0 the function
  ptr, ; 1 its context
  ptr, ; 2 the state of the run: 0 running, 1 stopped, or the address of the adapter that has failed
  ptr  ; 3 where to keep the position at which it failed
}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; Return 0 for a result, 1 if the position is rejected or fatal, and -1 if the run has ended.
define internal i64 @evaluate(ptr %adapter, i64 %size, ptr %position, i64 %count, ptr %vector, ptr %scalar) {
entry:
  %fields = load %Adapter, ptr %adapter
  %state.at = extractvalue %Adapter %fields, 2
  %state = load atomic i64, ptr %state.at monotonic, align 8
  %is_running = icmp eq i64 %state, 0
  br i1 %is_running, label %call, label %ended
ended:
  ret i64 -1
call:
  %function = extractvalue %Adapter %fields, 0
  %context = extractvalue %Adapter %fields, 1
  %status = call i64 %function(ptr %context, ptr %position, i64 %count, ptr %vector, ptr %scalar)
  ; OK and REJECTED of errors.py, and CLOSED of linker/cfunc. The others are FATAL and BROKEN.
  switch i64 %status, label %fail [ i64 0, label %pass i64 1, label %pass i64 -1, label %pass ]
pass:
  ret i64 %status
fail:
  %me = ptrtoint ptr %adapter to i64
  %swapped = cmpxchg ptr %state.at, i64 0, i64 %me seq_cst seq_cst
  %is_first = extractvalue { i64, i1 } %swapped, 1
  br i1 %is_first, label %record, label %reject
record:
  %record.at = extractvalue %Adapter %fields, 3
  %bytes = shl i64 %size, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %record.at, ptr %position, i64 %bytes, i1 false)
  br label %reject
reject:
  ret i64 1
}

; A positive result rejects the position. A negative one would make nutpie panic.
define i32 @logp(i64 %size, ptr %position, ptr %gradient, ptr %value, ptr %adapter) {
entry:
  %status = call i64 @evaluate(ptr %adapter, i64 %size, ptr %position, i64 %size, ptr %gradient, ptr %value)
  switch i64 %status, label %reject [ i64 0, label %scan i64 -1, label %normal ]
normal: ; A standard normal density.
  %j = phi i64 [ 0, %entry ], [ %j.after, %normal ]
  %sum = phi double [ 0.0, %entry ], [ %sum.after, %normal ]
  %x.at = getelementptr double, ptr %position, i64 %j
  %x = load double, ptr %x.at
  %slope = fneg double %x
  %slope.at = getelementptr double, ptr %gradient, i64 %j
  store double %slope, ptr %slope.at
  %square = fmul double %slope, %x
  %term = fmul double %square, 0.5
  %sum.after = fadd double %sum, %term
  store double %sum.after, ptr %value
  %j.after = add i64 %j, 1
  %j.more = icmp ult i64 %j.after, %size
  br i1 %j.more, label %normal, label %accept
scan: ; The value, and then each element of the gradient, must be finite.
  %i = phi i64 [ 0, %entry ], [ %after, %finite ]
  %number.at = phi ptr [ %value, %entry ], [ %element.at, %finite ]
  %bits = load i64, ptr %number.at
  %exponent = and i64 %bits, 9218868437227405312
  %not_finite = icmp eq i64 %exponent, 9218868437227405312
  br i1 %not_finite, label %reject, label %finite
finite:
  %element.at = getelementptr double, ptr %gradient, i64 %i
  %after = add i64 %i, 1
  %more = icmp ult i64 %i, %size
  br i1 %more, label %scan, label %accept
accept:
  ret i32 0
reject:
  ret i32 1
}

; From a position to all that is stored of it. Any result but zero would make nutpie panic.
define i32 @expand(i64 %size, i64 %count, ptr %position, ptr %stored, ptr %adapter) {
entry:
  %unused = alloca double
  %status = call i64 @evaluate(ptr %adapter, i64 %size, ptr %position, i64 %count, ptr %stored, ptr %unused)
  %is_ok = icmp eq i64 %status, 0
  br i1 %is_ok, label %done, label %fill
fill: ; Bytes of all ones are NaN.
  %bytes = shl i64 %count, 3
  call void @llvm.memset.p0.i64(ptr %stored, i8 -1, i64 %bytes, i1 false)
  br label %done
done:
  ret i32 0
}

; In the place of @expand, for a run that stores no variable.
define i32 @store_nothing(i64 %size, i64 %count, ptr %position, ptr %stored, ptr %adapter) {
  ret i32 0
}
