// The atom fixes the layouts around a contraction. Other tiles follow their rows.
builtin.module attributes {qcc.stage = "expand-math", qcc.target = "neon-dot"} {
  func.func @f(%x: !tile.buffer<i8[8, 8]>, %out: !tile.buffer<i32[2, 8]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %zero = tile.literal 0 : !tile.tile<2x8xi32, L0C>
      %a = tile.load %x[d0, d1] : !tile.tile<2x4xi8, L0A>
      %b = tile.load %x[d0, d1] : !tile.tile<4x8xi8, L0B>
      %sum = tile.contract %a, %b, %zero atom "sdot" : !tile.tile<2x8xi32, L0C>
      %y = tile.neg %sum : !tile.tile<2x8xi32, L0C>
      tile.store %y to %out[d0, d1]
      %free = tile.load %x[d0, d1] : !tile.tile<4x8xi8, UB>
    }
    func.return
  }
}
// CHECK: %a = {{.*}} L0A, element[d1:4, _:4] register[d0:2]>
// CHECK: %b = {{.*}} L0B, element[d0:4, d1:4] register[d1:2*4]>
// CHECK: %y = {{.*}} L0C, element[d1:4] register[d1:2*4, d0:2]>
// CHECK: %free = {{.*}} UB, element[d1:8, d0:2] register[d0:2*2]>
