// The third buffer takes the place of the first, which is dead by then.
builtin.module attributes {qcc.stage = "assign-layouts", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<i8[m, 64]>, %out: !tile.buffer<i8[m, 64]>) attributes {qcc.inputs = ["x"]} {
    %a = tile.alloc : !tile.buffer<i8[m, 64]>
    %b = tile.alloc : !tile.buffer<i8[m, 64]>
    %c = tile.alloc : !tile.buffer<i8[m, 64]>
    tile.parallel "to_a" (%task in m) {
      %v = tile.load %x[%task, d1] : !tile.tile<1x64xi8, UB>
      tile.store %v to %a[%task, d1]
    }
    tile.parallel "to_b" (%task in m) {
      %v = tile.load %a[%task, d1] : !tile.tile<1x64xi8, UB>
      tile.store %v to %b[%task, d1]
    }
    tile.parallel "to_c" (%task in m) {
      %v = tile.load %b[%task, d1] : !tile.tile<1x64xi8, UB>
      tile.store %v to %c[%task, d1]
    }
    tile.parallel "to_out" (%task in m) {
      %v = tile.load %c[%task, d1] : !tile.tile<1x64xi8, UB>
      tile.store %v to %out[%task, d1]
    }
    func.return
  }
}
// CHECK:      %a = vec.place [0]
// CHECK-NEXT: %b = vec.place [64*m]
// CHECK-NEXT: %c = vec.place [0]
