// A stage with a phase becomes an asynchronous copy into a swizzled ring, and a wait for it.
builtin.module attributes {qcc.stage = "tile", qcc.target = "sm_80"} {
  func.func @f(%x: !tile.buffer<i8[m, 512]>, %out: !tile.buffer<i8[1]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) threads 128 {
      %ring = tile.alloc : !tile.buffer<i8[2, 32, 128], L1>
      %c0 = vec.index [0] : index
      %c4 = vec.index [4] : index
      %c1 = vec.index [1] : index
      scf.for %kb = %c0 to %c4 step %c1 {
        tile.stage "lhs" to %ring (%i in 32, %k in 128) inside [m - d0 - 1] phase [%kb] atom "mma.m16n8k32.s8" step 32 {
          %a = qcc.read %x[%i, 128*%kb + %k] : i8
          qcc.yield %a
        }
      }
    }
    func.return
  }
}
// CHECK:      tile.alloc : !tile.buffer<i8[2, 32, 128], L1, padded[2, 32, 128] swizzle 16 [d0:8]>
// CHECK:      scf.for %kb
// CHECK-NEXT:   tile.copy %x[d0, 128*%kb + d1] to %ring[%kb mod 2, d0, d1] inside [m - d0 - 1]
// CHECK-NEXT:   vec.commit
// CHECK-NEXT:   vec.wait pending 0
