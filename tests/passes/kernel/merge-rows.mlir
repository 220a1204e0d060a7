// A row's maximum and its user become one kernel, which reads the row once.
builtin.module attributes {qcc.stage = "hoist-operands", qcc.target = "sm_80"} {
  func.func @f(%x: !qcc.tensor<f32[m, 768]>) -> !qcc.tensor<f32[m, 768]> {
    %top = qcc.map "kernel0" (%b in 1, %i in 1, %j in m) : !qcc.tensor<f32[m]> {
      %max = qcc.reduce "max" (%r in 768) : f32 {
        %v = qcc.read %x[%j, %r] : f32
        qcc.yield %v
      }
      qcc.write %max to 0 [%j]
    }
    %y = qcc.map "kernel1" (%b1 in 1, %i1 in m, %j1 in 768) : !qcc.tensor<f32[m, 768]> {
      %own = qcc.read %x[%i1, %j1] : f32
      %most = qcc.read %top[%i1] : f32
      %less = qcc.sub %own, %most : f32
      qcc.write %less to 0 [%i1, %j1]
    }
    func.return %y : !qcc.tensor<f32[m, 768]>
  }
}
// CHECK:      qcc.map "kernel0" (%batch in 1, %row in m, %column in 768)
// CHECK-NEXT:   %v = qcc.read %x[%row, %column] : f32
// CHECK-NEXT:   %max = qcc.across "max" %v size 768 : f32
// CHECK-NEXT:   %less = qcc.sub %v, %max : f32
// CHECK-NEXT:   qcc.write %less to 0 [%row, %column]
// CHECK-NOT:  qcc.map
