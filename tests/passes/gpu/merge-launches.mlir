// Independent tasks take ranges of one grid. One that reads what they write stays apart.
builtin.module attributes {qcc.stage = "stage-operands", qcc.target = "sm_80"} {
  func.func @f(%x: !tile.buffer<i32[96]>, %a: !tile.buffer<i32[96]>, %b: !tile.buffer<i32[64]>, %c: !tile.buffer<i32[32]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "first" (%i in 3) threads 32 {
      %u = tile.load %x[32*%i + d1] : !tile.tile<1x32xi32, UB>
      tile.store %u to %a[32*%i + d1]
    }
    tile.parallel "second" (%j in 2) threads 32 {
      %v = tile.load %x[32*%j + d1] : !tile.tile<1x32xi32, UB>
      tile.store %v to %b[32*%j + d1]
    }
    tile.parallel "third" (%k in 1) threads 32 {
      %w = tile.load %a[d1] : !tile.tile<1x32xi32, UB>
      tile.store %w to %c[d1]
    }
    func.return
  }
}
// CHECK: tile.call "first_routine" %x, %a, %b
// CHECK: tile.parallel "third"
// CHECK: tile.parallel "first_and_second" (%[[TASK:.*]] in 5) threads 32
// CHECK:   vec.test [2 - %[[TASK]]]
// CHECK:   } else {
