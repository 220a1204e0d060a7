// With a ring of three slots, copies run two iterations ahead.
builtin.module attributes {qcc.stage = "tile", qcc.target = "sm_80"} {
  func.func @f(%x: !tile.buffer<i8[16, 320]>, %out: !tile.buffer<i8[16, 32]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) threads 32 {
      %ring = tile.alloc : !tile.buffer<i8[3, 16, 32], L1>
      %zero = tile.literal 0 : !tile.tile<16x32xi8, UB>
      %c0 = vec.index [0] : index
      %c1 = vec.index [1] : index
      %c10 = vec.index [10] : index
      %total = scf.for %k = %c0 to %c10 step %c1 iter_args(%sum = %zero) -> (!tile.tile<16x32xi8, UB>) {
        tile.copy %x[d0, 32*%k + d1] to %ring[%k mod 3, d0, d1] as !tile.tile<16x32xi8, L1>
        vec.commit
        vec.wait pending 0
        %v = tile.load %ring[%k mod 3, d0, d1] : !tile.tile<16x32xi8, UB>
        %next = tile.add %sum, %v : !tile.tile<16x32xi8, UB>
        scf.yield %next : !tile.tile<16x32xi8, UB>
      }
      tile.store %total to %out[d0, d1]
    }
    func.return
  }
}
// CHECK:      tile.copy %x[d0, d1] to %ring[0, d0, d1]
// CHECK:      tile.copy %x[d0, d1 + 32] to %ring[1, d0, d1]
// CHECK:      scf.for %k = %c0 to %c8
// CHECK-NEXT:   vec.wait pending 1
// CHECK-NEXT:   tile.load %ring[%k mod 3, d0, d1]
// CHECK:        tile.copy %x[d0, 32*%k + d1 + 64] to %ring[(%k + 2) mod 3, d0, d1]
// CHECK:      scf.for {{.*}} to %c2
// CHECK-NOT:    tile.copy
