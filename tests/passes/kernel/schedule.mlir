// Run-time rows give two variants. Run-time weights are staged in both.
builtin.module attributes {qcc.stage = "hoist-operands", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 800]>, %w: !qcc.tensor<i8[800, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 800) atom "sdot" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK: schedule [small(block = [6, 32, 8], tile = [6, 16, 8], atom = "sdot", max_rows = 6, stage = ["rhs"]{{.*}}), wide({{.*}}stage = ["rhs"]
