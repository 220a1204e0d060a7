// The wait comes before the first use of what a launch may write. A load after a store rules it out.
builtin.module attributes {qcc.stage = "cleanup", qcc.target = "sm_90a"} {
  func.func @f(%x: !tile.buffer<i32[2]>, %y: !tile.buffer<i32[2]>) attributes {qcc.inputs = ["x"]} {
    %w = qcc.constant [3, 4] : !tile.buffer<i32[2]>
    tile.parallel "early" (%i in 1) threads 32 {
      %a = vec.load %w[0] : vector<2xi32>
      %b = vec.load %x[0] : vector<2xi32>
      %sum = vec.add %a, %b : vector<2xi32>
      vec.store %sum to %y[0]
    }
    tile.parallel "plain" (%j in 1) threads 32 {
      %c = vec.load %x[0] : vector<1xi32>
      vec.store %c to %y[0]
      %d = vec.load %x[1] : vector<1xi32>
      vec.store %d to %y[1]
    }
    func.return
  }
}
// CHECK: vec.load %w[0]
// CHECK-NEXT: vec.await_launch
// CHECK-NEXT: vec.load %x[0]
// CHECK: tile.parallel "plain"
// CHECK-NOT: vec.await_launch
