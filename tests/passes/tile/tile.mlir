// Without an epilogue size, the accumulators go from the loop's registers to the result.
builtin.module attributes {qcc.stage = "fold-constants", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) schedule [wide(block = [2, 64, 8], tile = [2, 64, 4])] : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) atom "sdot" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK:      func.func @f({{.*}}, %out: !tile.buffer<i32[m, 64]>)
// CHECK-NEXT:   tile.parallel "kernel0" (%task in (m + 1) floordiv 2)
// CHECK:          scf.for %k
// CHECK-NEXT:       tile.load %x[2*%task + d0, 4*%k + d1] inside [m - 2*%task - d0 - 1] : !tile.tile<2x4xi8, L0A>
// CHECK-NEXT:       tile.load %w[4*%k + d0, d1] : !tile.tile<4x64xi8, L0B>
// CHECK-NEXT:       tile.contract
// CHECK:          tile.guarded nonempty {
// CHECK-NEXT:       tile.store {{.*}} to %out[2*%task + d0, d1] inside [m - 2*%task - d0 - 1]

// -----

// A staged operand and spilled accumulators get local buffers, and the last row its own height.
builtin.module attributes {qcc.stage = "fold-constants", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) schedule [wide(block = [8, 8, 8], tile = [2, 8, 4], stage = ["rhs"], epilogue = [1, 8], edges = "shrink")] : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) atom "sdot" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK: tile.alloc : !tile.buffer<i8[8, 8], L1>
// CHECK: tile.alloc : !tile.buffer<i32[2, 8], L0C>
// CHECK: tile.stage "rhs" to %rhs_block (%n in 8, %k in 8)
// CHECK: tile.contract {{.*}} : !tile.tile<2x8xi32, L0C>
// CHECK: tile.contract {{.*}} : !tile.tile<1x8xi32, L0C>
// CHECK: tile.load %acc_spill[{{.*}} : !tile.tile<1x8xi32, UB>

// -----

// With the left operand stationary, the loop over rows is the outer one. The weights stream past.
builtin.module attributes {qcc.stage = "fold-constants", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) schedule [wide(block = [8, 64, 8], tile = [2, 8, 4], epilogue = [1, 8], stationary = "lhs", stream = ["rhs"])] : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) atom "sdot" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK:      scf.for %i
// CHECK:        scf.for %j
// CHECK:          scf.for %k
// CHECK-NEXT:       tile.load %x[{{.*}}] : !tile
// CHECK-NEXT:       tile.load %w[4*%k + d0, 8*%j + d1] streaming : !tile
