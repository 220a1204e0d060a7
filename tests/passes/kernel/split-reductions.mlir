// Whole parts go to a kernel of their own, and the rest stays.
builtin.module attributes {qcc.stage = "hoist-operands", qcc.target = "sm_80"} {
  func.func @f(%x: !qcc.tensor<i32[n]>) -> !qcc.tensor<i32[]> {
    %y = qcc.map "kernel0" (%b in 1, %i in 1, %j in 1) : !qcc.tensor<i32[]> {
      %sum = qcc.reduce "sum" (%r in n) : i32 {
        %v = qcc.read %x[%r] : i32
        qcc.yield %v
      }
      qcc.write %sum to 0 [0]
    }
    func.return %y : !qcc.tensor<i32[]>
  }
}
// CHECK: qcc.map "kernel0_parts" role "parts" serves "kernel0" ({{.*}} in n floordiv 8192)
// CHECK:   qcc.reduce "sum" (%{{.*}} in 8192)
// CHECK: qcc.map "kernel0"
// CHECK:   qcc.reduce "sum" (%{{.*}} in n floordiv 8192)
// CHECK:   qcc.reduce "sum" (%{{.*}} in n mod 8192)
// CHECK:   qcc.add

// -----

// A CPU's parts of a column are interleaved, so that those of a thin matrix fill vectors.
builtin.module attributes {qcc.stage = "hoist-operands", qcc.target = "generic"} {
  func.func @f(%x: !qcc.tensor<f64[n, 3]>) -> !qcc.tensor<f64[3]> {
    %y = qcc.map "kernel0" (%b in 1, %i in 1, %j in 3) : !qcc.tensor<f64[3]> {
      %sum = qcc.reduce "sum" (%r in n) order "steps" : f64 {
        %v = qcc.read %x[%r, %j] : f64
        qcc.yield %v
      }
      qcc.write %sum to 0 [%j]
    }
    func.return %y : !qcc.tensor<f64[3]>
  }
}
// CHECK: qcc.map "kernel0_parts" {{.*}} in n floordiv 512, %{{.*}} in 48)
// CHECK:   qcc.reduce "sum" (%{{.*}} in 32)
// CHECK: qcc.map "kernel0"
// CHECK:   qcc.reduce "sum" (%{{.*}} in n mod 512)
