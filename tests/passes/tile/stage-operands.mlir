// Row-major weights are copied four rows at a time, into the order of the atom's fragments.
builtin.module attributes {qcc.stage = "stage-shared", qcc.target = "neon-dot"} {
  func.func @f(%w: !tile.buffer<i8[30, 64]>, %out: !tile.buffer<i8[1]>) attributes {qcc.inputs = ["w"]} {
    tile.parallel "kernel0" (%task in 1) {
      %block = tile.alloc : !tile.buffer<i8[64, 32], L1>
      tile.stage "rhs" to %block (%n in 64, %k in 30) inside [29 - d1] atom "sdot" step 8 {
        %r = qcc.read %w[%k, %n] : i8
        qcc.yield %r
      }
    }
    func.return
  }
}
// CHECK:      tile.alloc : !tile.buffer<i8[64, 32], L1, padded[64, 32] block[d1:4, d0:8]>
// CHECK:      scf.for %k
// CHECK:        scf.for %j
// CHECK:          tile.load %w[4*%k + d0, 8*%j + d1] inside [29 - 4*%k - d0] : !tile.tile<4x8xi8, L0B>
// CHECK-NEXT:     tile.mask
// CHECK-NEXT:     tile.store {{.*}} to %block[8*%j + d1, 4*%k + d0]

// -----

// Weights whose columns lie far apart are read a few columns at a time, in whole cache lines.
builtin.module attributes {qcc.stage = "stage-shared", qcc.target = "neon-dot"} {
  func.func @f(%w: !tile.buffer<i8[8, 128]>, %out: !tile.buffer<i8[1]>) attributes {qcc.inputs = ["w"]} {
    tile.parallel "kernel0" (%task in 1) {
      %block = tile.alloc : !tile.buffer<i8[8, 128], L1>
      tile.stage "rhs" to %block (%n in 8, %k in 128) atom "sdot" step 8 lookahead {
        %r = qcc.read %w[%n, %k] : i8
        qcc.yield %r
      }
    }
    func.return
  }
}
// CHECK:      scf.for %j
// CHECK:        scf.for %k
// CHECK:          tile.load %w[4*%j + d1, 64*%k + d0] : !tile.tile<64x4xi8, L0B>
// CHECK:          tile.prefetch %w[{{.*}}] bytes 256 level 2
