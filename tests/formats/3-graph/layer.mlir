builtin.module attributes {qcc.format = 1 : i64, qcc.stage = "input", qcc.target = "sm_80"} {
  func.func @layer(%x: !qcc.tensor<i8[m, 12]>, %shift: !qcc.tensor<i32[m]>) -> !qcc.tensor<i32[m, 10]> attributes {qcc.inputs = ["x", "shift"]} {
    %W = qcc.constant "ae62fe54c9f31bf4.npy" : !qcc.tensor<i8[12, 10]>
    %matmul = qcc.matmul %x, %W : !qcc.tensor<i32[m, 10]>
    %reshape = qcc.reshape %shift : !qcc.tensor<i32[m, 1]>
    %add = qcc.add %matmul, %reshape : !qcc.tensor<i32[m, 10]>
    %const = qcc.constant [0] : !qcc.tensor<i32[]>
    %maximum = qcc.maximum %add, %const : !qcc.tensor<i32[m, 10]>
    func.return %maximum : !qcc.tensor<i32[m, 10]>
  }
}
