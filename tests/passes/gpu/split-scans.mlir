// The totals of whole parts are scanned first, and then each part in registers.
builtin.module attributes {qcc.stage = "split-reductions", qcc.target = "sm_80"} {
  func.func @f(%x: !qcc.tensor<i32[8192]>) -> !tile.buffer<i32[8192]> {
    %y = tile.alloc : !tile.buffer<i32[8192]>
    qcc.map "kernel0" ordered (%b in 1, %i in 8192, %j in 1) {
      %earlier = qcc.read %y[%i - 1] inside [%i - 1] fill 0 : i32
      %v = qcc.read %x[%i] : i32
      %sum = qcc.add %earlier, %v : i32
      qcc.store %sum to %y[%i]
    }
    func.return %y : !tile.buffer<i32[8192]>
  }
}
// CHECK: qcc.map "kernel0_parts"
// CHECK:   qcc.reduce "sum" (%{{.*}} in 2048)
// CHECK: qcc.map "kernel0"
// CHECK:   qcc.across
