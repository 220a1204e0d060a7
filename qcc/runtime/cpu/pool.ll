; The process's thread pool. Its one entry is the `parallel_for` of a `qcc_pool`.
;
; A job is a count of calls that nobody has claimed yet. The caller claims them too, so a job ends
; even if no helper ever runs, and the caller waits only for calls that are under way.
;
; State, at byte offsets (pool.py allocates it):
;     0 unclaimed    8 task    16 args    24 mode    64 finished    128 busy    132 helpers
;   136 sleepers   144 place   192 mutex  320 condition  448 upcoming
;
; `mode` is the caller's floating-point control register: rounding, and flushing to zero. Each call
; runs under it, so that no result depends on which thread computed it.
;
; `upcoming` is where a program's next weights start, and the bytes of each worker's share of them.
; An idle helper prefetches the start of its share, so memory stays busy during serial kernels.

declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()

; One step of a spin. It yields now and then, in case the awaited thread needs this core.
define internal void @relax(i32 %spins) nounwind {
  %low = and i32 %spins, 63
  %yields = icmp eq i32 %low, 63
  br i1 %yields, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  $PAUSE
  ret void
}

; Prefetches a few more lines, or returns false. `own` is a helper's last worker, the weights that it
; last saw, and how much of them it has fetched. A torn or stale address does no harm.
define internal i1 @prefetch_some(ptr %state, ptr %own) nounwind {
  %weights.at = getelementptr i8, ptr %state, i64 448
  %share.at = getelementptr i8, ptr %state, i64 456
  %seen.at = getelementptr i8, ptr %own, i64 8
  %done.at = getelementptr i8, ptr %own, i64 16
  %weights = load atomic ptr, ptr %weights.at monotonic, align 8
  %share = load atomic i64, ptr %share.at monotonic, align 8
  %seen = load ptr, ptr %seen.at
  %earlier = load i64, ptr %done.at
  %same = icmp eq ptr %weights, %seen
  %done = select i1 %same, i64 %earlier, i64 0
  %most = call i64 @llvm.umin.i64(i64 %share, i64 $AHEAD)
  %more = icmp ult i64 %done, %most
  br i1 %more, label %begin, label %idle
begin:
  %worker = load i64, ptr %own
  %skipped = mul i64 %worker, %share
  %start = getelementptr i8, ptr %weights, i64 %skipped
  %end = add i64 %done, 512
  store ptr %weights, ptr %seen.at
  store i64 %end, ptr %done.at
  br label %fetch
fetch:
  %offset = phi i64 [%done, %begin], [%next, %fetch]
  %line = getelementptr i8, ptr %start, i64 %offset
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1)
  %next = add i64 %offset, 64
  %again = icmp ult i64 %next, %end
  br i1 %again, label %fetch, label %fetched
fetched:
  ret i1 true
idle:
  ret i1 false
}

; Claims and makes one call of the current job, and notes its worker. False if none is left.
define internal i1 @run_one(ptr %state, ptr %own) nounwind {
  br label %look
look:
  %left = load atomic i32, ptr %state seq_cst, align 4
  %none = icmp eq i32 %left, 0
  br i1 %none, label %idle, label %claim
claim:
  %worker = sub i32 %left, 1
  %swap = cmpxchg ptr %state, i32 %left, i32 %worker seq_cst seq_cst
  %won = extractvalue { i32, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  ; The job cannot end, or be replaced, until this call is counted as finished.
  %task.at = getelementptr i8, ptr %state, i64 8
  %args.at = getelementptr i8, ptr %state, i64 16
  %task = load ptr, ptr %task.at
  %args = load ptr, ptr %args.at
  %mode = getelementptr i8, ptr %state, i64 24
  $ADOPT_MODE
  %wide = zext i32 %worker to i64
  store i64 %wide, ptr %own
  call void %task(ptr %args, i32 %worker)
  %finished = getelementptr i8, ptr %state, i64 64
  atomicrmw add ptr %finished, i32 1 release
  ret i1 true
idle:
  ret i1 false
}

define internal ptr @helper(ptr %state) nounwind {
start:
  %own = alloca [3 x i64]
  store [3 x i64] zeroinitializer, ptr %own
  %sleepers = getelementptr i8, ptr %state, i64 136
  %mutex = getelementptr i8, ptr %state, i64 192
  %condition = getelementptr i8, ptr %state, i64 320
  br label %work
work:
  %spins = phi i32 [0, %start], [0, %work], [%spins, %idle], [%next, %spin], [0, %awake]
  %ran = call i1 @run_one(ptr %state, ptr %own)
  br i1 %ran, label %work, label %idle
idle:
  %fetched = call i1 @prefetch_some(ptr %state, ptr %own)
  br i1 %fetched, label %work, label %spin
spin:
  call void @relax(i32 %spins)
  %next = add i32 %spins, 1
  %patient = icmp ult i32 %next, $SPINS
  br i1 %patient, label %work, label %doze
doze:
  ; Announce, then look again. The caller posts, then looks for sleepers. So one sees the other.
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  %left = load atomic i32, ptr %state seq_cst, align 4
  %none = icmp eq i32 %left, 0
  br i1 %none, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %work
}

; Starts helpers until there are enough, or the system refuses.
define internal void @start_helpers(ptr %state, i32 %wanted) nounwind {
  %thread = alloca i64
  %helpers = getelementptr i8, ptr %state, i64 132
  br label %count
count:
  %have = load i32, ptr %helpers
  %short = icmp slt i32 %have, %wanted
  br i1 %short, label %create, label %done
create:
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @helper, ptr %state)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %record, label %done
record:
  %handle = load i64, ptr %thread
  %place.at = getelementptr i8, ptr %state, i64 144
  %place = load ptr, ptr %place.at
  call void %place(i64 %handle)
  call i32 @pthread_detach(i64 %handle)
  %more = add i32 %have, 1
  store i32 %more, ptr %helpers
  br label %count
done:
  ret void
}

; Wakes sleepers, if the helpers that are awake are too few.
define internal void @wake(ptr %state, i32 %wanted) nounwind {
start:
  %helpers.at = getelementptr i8, ptr %state, i64 132
  %sleepers.at = getelementptr i8, ptr %state, i64 136
  %mutex = getelementptr i8, ptr %state, i64 192
  %condition = getelementptr i8, ptr %state, i64 320
  %helpers = load i32, ptr %helpers.at
  %sleepers = load atomic i32, ptr %sleepers.at seq_cst, align 4
  %awake = sub i32 %helpers, %sleepers
  %enough = icmp sge i32 %awake, %wanted
  br i1 %enough, label %done, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %signal
signal:
  %woken = phi i32 [%awake, %lock], [%next, %signal]
  call i32 @pthread_cond_signal(ptr %condition)
  %next = add i32 %woken, 1
  %short = icmp slt i32 %next, %wanted
  br i1 %short, label %signal, label %done
done:
  ret void
}

define void @qcc_parallel_for(ptr %state, ptr %task, ptr %args, i32 %workers) nounwind {
start:
  %own = alloca i64
  %busy = getelementptr i8, ptr %state, i64 128
  %taken = atomicrmw xchg ptr %busy, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %post, label %alone
alone:
  ; Another caller has the pool, and its cores. Do the work here instead of waiting.
  %worker = phi i32 [0, %start], [%following, %alone]
  call void %task(ptr %args, i32 %worker)
  %following = add i32 %worker, 1
  %more = icmp slt i32 %following, %workers
  br i1 %more, label %alone, label %done
post:
  %others = sub i32 %workers, 1
  call void @start_helpers(ptr %state, i32 %others)
  %task.at = getelementptr i8, ptr %state, i64 8
  %args.at = getelementptr i8, ptr %state, i64 16
  %finished = getelementptr i8, ptr %state, i64 64
  %mode = getelementptr i8, ptr %state, i64 24
  $SAVE_MODE
  store ptr %task, ptr %task.at
  store ptr %args, ptr %args.at
  store atomic i32 0, ptr %finished monotonic, align 4
  store atomic i32 %workers, ptr %state seq_cst, align 4
  call void @wake(ptr %state, i32 %others)
  br label %work
work:
  %ran = call i1 @run_one(ptr %state, ptr %own)
  br i1 %ran, label %work, label %wait
wait:
  %spins = phi i32 [0, %work], [%next, %spin]
  %count = load atomic i32, ptr %finished acquire, align 4
  %all = icmp eq i32 %count, %workers
  br i1 %all, label %release, label %spin
spin:
  call void @relax(i32 %spins)
  %next = add i32 %spins, 1
  br label %wait
release:
  store atomic i32 0, ptr %busy release, align 4
  br label %done
done:
  ret void
}
