// A task takes four short rows, so its stage fetches the next task's four, of both buffers.
builtin.module attributes {qcc.stage = "deduplicate", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[64, 48]>, %out: !tile.buffer<f32[64, 32]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0_chain" (%slice in 16) {
      qcc.map "kernel0" (%batch in 1, %row in 4, %column in 32) schedule [wide(block = [4, 32], tile = [1, 32])] {
        %a = qcc.read %x[4*%slice + %row, %column] : f32
        qcc.store %a to %out[4*%slice + %row, %column]
      }
    }
    func.return
  }
}
// CHECK:      tile.parallel
// CHECK-NEXT:   tile.prefetch_ahead %x[192*%slice + 192] count 32 rows [4, 48] level 2
// CHECK-NEXT:   tile.prefetch_ahead %out[128*%slice + 128] count 32 rows [4, 32] level 2
// CHECK-NEXT:   qcc.map "kernel0"
