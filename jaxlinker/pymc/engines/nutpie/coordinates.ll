; nutpie's two C functions in other coordinates. coordinates.py has the formula.

%Changed = type {
  ptr, ; 0 nutpie's function of a position
  ptr, ; 1 its last argument
  ptr, ; 2 center
  ptr, ; 3 scales
  i64, ; 4 the number of directions
  ptr, ; 5 directions, one in each row
  ptr  ; 6 stretches
}

define internal double @dot(i64 %size, ptr %a, ptr %b) {
entry:
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %sum = phi double [ 0.0, %entry ], [ %sum.next, %loop ]
  %a.at = getelementptr double, ptr %a, i64 %i
  %b.at = getelementptr double, ptr %b, i64 %i
  %a.i = load double, ptr %a.at
  %b.i = load double, ptr %b.at
  %product = fmul contract double %a.i, %b.i
  %sum.next = fadd reassoc contract double %sum, %product
  %next = add nuw i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %loop, label %done
done:
  ret double %sum.next
}

; total += factor * vector
define internal void @add(i64 %size, ptr noalias %total, double %factor, ptr noalias %vector) {
entry:
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %total.at = getelementptr double, ptr %total, i64 %i
  %vector.at = getelementptr double, ptr %vector, i64 %i
  %total.i = load double, ptr %total.at
  %vector.i = load double, ptr %vector.at
  %product = fmul contract double %factor, %vector.i
  %sum = fadd contract double %total.i, %product
  store double %sum, ptr %total.at
  %next = add nuw i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %loop, label %done
done:
  ret void
}

; vector *= scales
define internal void @scale(ptr %changed, i64 %size, ptr noalias %vector) noinline {
entry:
  %fields = load %Changed, ptr %changed
  %scales = extractvalue %Changed %fields, 3
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %vector.at = getelementptr double, ptr %vector, i64 %i
  %scale.at = getelementptr double, ptr %scales, i64 %i
  %vector.i = load double, ptr %vector.at
  %scale.i = load double, ptr %scale.at
  %product = fmul double %vector.i, %scale.i
  store double %product, ptr %vector.at
  %next = add nuw i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %loop, label %done
done:
  ret void
}

; Stretch a vector along each direction in turn. They are orthogonal, so the order does not matter.
define internal void @stretch(ptr %changed, i64 %size, ptr %vector) noinline {
entry:
  %fields = load %Changed, ptr %changed
  %count = extractvalue %Changed %fields, 4
  %directions = extractvalue %Changed %fields, 5
  %stretches = extractvalue %Changed %fields, 6
  br label %test
test:
  %k = phi i64 [ 0, %entry ], [ %next, %body ]
  %more = icmp ult i64 %k, %count
  br i1 %more, label %body, label %done
body:
  %offset = mul i64 %k, %size
  %direction = getelementptr double, ptr %directions, i64 %offset
  %stretch.at = getelementptr double, ptr %stretches, i64 %k
  %stretch = load double, ptr %stretch.at
  %growth = fsub double %stretch, 1.0
  %length = call double @dot(i64 %size, ptr %direction, ptr %vector)
  %factor = fmul double %growth, %length
  call void @add(i64 %size, ptr %vector, double %factor, ptr %direction)
  %next = add nuw i64 %k, 1
  br label %test
done:
  ret void
}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal void @to_position(ptr %changed, i64 %size, ptr %point, ptr %position) noinline {
  %fields = load %Changed, ptr %changed
  %center = extractvalue %Changed %fields, 2
  %bytes = shl i64 %size, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %position, ptr %point, i64 %bytes, i1 false)
  call void @stretch(ptr %changed, i64 %size, ptr %position)
  call void @scale(ptr %changed, i64 %size, ptr %position)
  call void @add(i64 %size, ptr %position, double 1.0, ptr %center)
  ret void
}

define i32 @logp(i64 %size, ptr %point, ptr %gradient, ptr %value, ptr %changed) {
  %position = alloca double, i64 %size
  call void @to_position(ptr %changed, i64 %size, ptr %point, ptr %position)
  %fields = load %Changed, ptr %changed
  %logp = extractvalue %Changed %fields, 0
  %adapter = extractvalue %Changed %fields, 1
  %code = call i32 %logp(i64 %size, ptr %position, ptr %gradient, ptr %value, ptr %adapter)
  call void @scale(ptr %changed, i64 %size, ptr %gradient)
  call void @stretch(ptr %changed, i64 %size, ptr %gradient)
  ret i32 %code
}

define i32 @expand(i64 %size, i64 %count, ptr %point, ptr %stored, ptr %changed) {
  %position = alloca double, i64 %size
  call void @to_position(ptr %changed, i64 %size, ptr %point, ptr %position)
  %fields = load %Changed, ptr %changed
  %expand = extractvalue %Changed %fields, 0
  %adapter = extractvalue %Changed %fields, 1
  %code = call i32 %expand(i64 %size, i64 %count, ptr %position, ptr %stored, ptr %adapter)
  ret i32 %code
}
