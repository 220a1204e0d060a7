// Nothing needs the old value, so the input is written in place.
func.func @f(%x: !qcc.tensor<f32[m]>, %y: !qcc.tensor<f32[4]>) attributes {qcc.updates = ["x"]} {
  %new = qcc.update_slice %x[2] with %y : !qcc.tensor<f32[m]>
  qcc.commit %new to %x
  func.return
}
// CHECK:      %new = qcc.reuse %x
// CHECK-NEXT: qcc.map
// CHECK-NOT:  tile.alloc
// CHECK:      qcc.commit %new to %x

// -----

// The old value is returned, so the new one is built apart, and copied back at the end.
func.func @f(%x: !qcc.tensor<f32[m]>, %y: !qcc.tensor<f32[4]>) -> !qcc.tensor<f32[m]> attributes {qcc.updates = ["x"]} {
  %new = qcc.update_slice %x[2] with %y : !qcc.tensor<f32[m]>
  qcc.commit %new to %x
  func.return %x : !qcc.tensor<f32[m]>
}
// CHECK:      %new = tile.alloc
// CHECK-NEXT: role "copy"
// CHECK:      %state = qcc.reuse %x
// CHECK-NEXT: role "copy_back"
// CHECK:      qcc.commit %state to %x
