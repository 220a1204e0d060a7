// Left rows are padded to a cache line. Weights go in panels, in the atom's order.
builtin.module attributes {qcc.stage = "schedule", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 2]>) -> !qcc.tensor<i32[m, 3]> {
    %w = qcc.constant [1, 2, 3, 4, 5, 6] : !qcc.tensor<i8[2, 3]>
    %lhs = qcc.map "lhs" (%b in 1, %i in m, %k in 2) schedule [wide(block = [1, 2], tile = [1, 2])] : !qcc.tensor<i8[1, m, 2]> {
      %v = qcc.read %x[%i, %k] : i8
      qcc.write %v to 0 [0, %i, %k]
    }
    %rhs = qcc.map "rhs" (%b in 1, %j in 3, %k in 2) : !qcc.tensor<i8[1, 3, 2]> {
      %v = qcc.read %w[%k, %j] : i8
      qcc.write %v to 0 [0, %j, %k]
    }
    %y = qcc.map "kernel0" (%b in 1, %i in m, %j in 3) schedule [wide(block = [2, 8, 4], tile = [2, 8, 4])] : !qcc.tensor<i32[m, 3]> {
      %acc = qcc.contract (%k in 2) atom "sdot" : i32 {
        %l = qcc.read %lhs[0, %i, %k] : i8
        %r = qcc.read %rhs[0, %j, %k] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%i, %j]
    }
    func.return %y : !qcc.tensor<i32[m, 3]>
  }
}
// CHECK: !qcc.tensor<i8[1, m, 2], padded[1, m, 64]>
// CHECK: !qcc.tensor<i8[1, 3, 2], padded[1, 8, 4] block[d1:4, d0:8]>
