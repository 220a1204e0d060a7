; Checks a call's NumPy arrays against what the last call had, and if they match, runs the program.
; Python takes half a microsecond an array to do the same. shortcut.py fills in the blanks.
;
; The plan is a row of 64-bit words:
;   the program, the type ndarray, how many arrays, how many sizes, the sizes,
;   then for each array: its dtype, the flags that it needs, its bytes, its rank, its shape.
; `tail` holds the last three arguments: the workspace, its size and the pool.

define internal i64 @word(ptr %base, i64 %number) alwaysinline nounwind {
  %at = getelementptr i64, ptr %base, i64 %number
  %value = load i64, ptr %at
  ret i64 %value
}

define internal i1 @matches(ptr %array, i64 %type, ptr %wanted) alwaysinline nounwind {
start:
  %type.at = getelementptr i8, ptr %array, i64 $TYPE
  %own.type = load i64, ptr %type.at
  %is.array = icmp eq i64 %own.type, %type
  br i1 %is.array, label %fields, label %no
fields:
  %rank.at = getelementptr i8, ptr %array, i64 $RANK
  %shape.at = getelementptr i8, ptr %array, i64 $SHAPE
  %dtype.at = getelementptr i8, ptr %array, i64 $DTYPE
  %flags.at = getelementptr i8, ptr %array, i64 $FLAGS
  %rank.32 = load i32, ptr %rank.at
  %flags.32 = load i32, ptr %flags.at
  %rank = zext i32 %rank.32 to i64
  %flags = zext i32 %flags.32 to i64
  %shape = load ptr, ptr %shape.at
  %dtype = load i64, ptr %dtype.at
  %wanted.dtype = call i64 @word(ptr %wanted, i64 0)
  %wanted.flags = call i64 @word(ptr %wanted, i64 1)
  %wanted.rank = call i64 @word(ptr %wanted, i64 3)
  %wanted.shape = getelementptr i64, ptr %wanted, i64 4
  %held = and i64 %flags, %wanted.flags
  %same.dtype = icmp eq i64 %dtype, %wanted.dtype
  %same.flags = icmp eq i64 %held, %wanted.flags
  %same.rank = icmp eq i64 %rank, %wanted.rank
  %both = and i1 %same.dtype, %same.flags
  %all = and i1 %both, %same.rank
  br i1 %all, label %axes, label %no
axes:
  %axis = phi i64 [0, %fields], [%next, %compare]
  %done = icmp eq i64 %axis, %rank
  br i1 %done, label %yes, label %compare
compare:
  %size = call i64 @word(ptr %shape, i64 %axis)
  %wanted.size = call i64 @word(ptr %wanted.shape, i64 %axis)
  %next = add i64 %axis, 1
  %same.size = icmp eq i64 %size, %wanted.size
  br i1 %same.size, label %axes, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Whether array `last` overlaps an earlier one, where either of the two is written.
define internal i1 @overlaps(ptr %starts, ptr %ends, ptr %flags, i64 %last) alwaysinline nounwind {
start:
  %first = call i64 @word(ptr %starts, i64 %last)
  %end = call i64 @word(ptr %ends, i64 %last)
  %own.flags = call i64 @word(ptr %flags, i64 %last)
  br label %look
look:
  %other = phi i64 [0, %start], [%next, %compare]
  %done = icmp eq i64 %other, %last
  br i1 %done, label %no, label %compare
compare:
  %other.first = call i64 @word(ptr %starts, i64 %other)
  %other.end = call i64 @word(ptr %ends, i64 %other)
  %other.flags = call i64 @word(ptr %flags, i64 %other)
  %either = or i64 %own.flags, %other.flags
  %writes = and i64 %either, $WRITABLE
  %matters = icmp ne i64 %writes, 0
  %below = icmp ult i64 %other.first, %end
  %above = icmp ult i64 %first, %other.end
  %meets = and i1 %below, %above
  %clashes = and i1 %meets, %matters
  %next = add i64 %other, 1
  br i1 %clashes, label %yes, label %look
yes:
  ret i1 true
no:
  ret i1 false
}

; Returns the program's status, or -1 if the arrays do not match.
define i32 @qcc_shortcut(ptr %tuple, ptr %plan, ptr %tail) nounwind {
start:
  %arguments = alloca [$COUNT x i64]
  %ends = alloca [$COUNT x i64]
  %flags = alloca [$COUNT x i64]
  %program = load ptr, ptr %plan
  %type = call i64 @word(ptr %plan, i64 1)
  %count = call i64 @word(ptr %plan, i64 2)
  %size.count = call i64 @word(ptr %plan, i64 3)
  %sizes = getelementptr i64, ptr %plan, i64 4
  %first = getelementptr i64, ptr %sizes, i64 %size.count
  %items = getelementptr i8, ptr %tuple, i64 $ITEMS
  br label %check
check:
  %number = phi i64 [0, %start], [%next, %record]
  %wanted = phi ptr [%first, %start], [%following, %record]
  %array.at = getelementptr ptr, ptr %items, i64 %number
  %done = icmp eq i64 %number, %count
  br i1 %done, label %sizing, label %match
match:
  %array = load ptr, ptr %array.at
  %fits = call i1 @matches(ptr %array, i64 %type, ptr %wanted)
  br i1 %fits, label %record, label %miss
record:
  %data.at = getelementptr i8, ptr %array, i64 $DATA
  %data = load i64, ptr %data.at
  %own.flags = call i64 @word(ptr %wanted, i64 1)
  %bytes = call i64 @word(ptr %wanted, i64 2)
  %rank = call i64 @word(ptr %wanted, i64 3)
  %end = add i64 %data, %bytes
  %argument.at = getelementptr i64, ptr %arguments, i64 %number
  %end.at = getelementptr i64, ptr %ends, i64 %number
  %flags.at = getelementptr i64, ptr %flags, i64 %number
  store i64 %data, ptr %argument.at
  store i64 %end, ptr %end.at
  store i64 %own.flags, ptr %flags.at
  %length = add i64 %rank, 4
  %following = getelementptr i64, ptr %wanted, i64 %length
  %next = add i64 %number, 1
  %clash = call i1 @overlaps(ptr %arguments, ptr %ends, ptr %flags, i64 %number)
  br i1 %clash, label %miss, label %check
sizing:
  %copied = phi i64 [0, %check], [%more, %copy]
  %position = add i64 %count, %copied
  %free = getelementptr i64, ptr %arguments, i64 %position
  %complete = icmp eq i64 %copied, %size.count
  br i1 %complete, label %run, label %copy
copy:
  %size = call i64 @word(ptr %sizes, i64 %copied)
  store i64 %size, ptr %free
  %more = add i64 %copied, 1
  br label %sizing
run:
  %last = load <3 x i64>, ptr %tail, align 8
  store <3 x i64> %last, ptr %free, align 8
  ; Always $COUNT arguments: in the C calling convention, a function ignores those that it lacks.
  $LOADS
  %status = call i32 %program($ARGUMENTS)
  ret i32 %status
miss:
  ret i32 -1
}
