/* main FILE.wav PHONEME... speaks. The voice decides how long that takes, so it allocates. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "voice.h"

enum { RATE = 22050 };

static void *allocate(size_t bytes, void *context) { return (void)context, malloc(bytes); }
static void release(void *memory, void *context) { (void)context, free(memory); }

/* Every target of qcc is little-endian, as a WAV file is. */
static int write_wav(const char *path, const float *samples, uint32_t count) {
  FILE *file = fopen(path, "wb");
  if (!file) return perror(path), 1;
  const uint32_t size = 36 + 2 * count, data = 2 * count;
  const uint32_t format[] = {16, 1 | 1 << 16 /* PCM, mono */, RATE, 2 * RATE, 2 | 16 << 16};
  fputs("RIFF", file), fwrite(&size, 4, 1, file);
  fputs("WAVEfmt ", file), fwrite(format, 4, 5, file);
  fputs("data", file), fwrite(&data, 4, 1, file);
  for (uint32_t n = 0; n < count; n++) {
    const int16_t sample = (int16_t)(32767 * fmaxf(-1, fminf(samples[n], 1)));
    fwrite(&sample, 2, 1, file);
  }
  return fclose(file) != 0;
}

int main(int argc, char **argv) {
  if (argc < 3) return fprintf(stderr, "usage: %s FILE.wav PHONEME...\n", argv[0]), 2;
  const int64_t count = argc - 2, seed = time(NULL);
  int64_t *phonemes = malloc(count * sizeof *phonemes);
  for (int n = 0; n < count; n++) phonemes[n] = atoi(argv[n + 2]);

  const float scales[] = {0.667f, 1, 0.333f}; /* the noise, the length, and the length's noise */
  const qcc_allocator allocator = {allocate, release, NULL};
  const size_t bytes = voice_workspace_size(count, seed, NULL);
  void *workspace = malloc(bytes);
  qcc_result speech;
  const int32_t status =
      voice_run(phonemes, &count, scales, &speech, count, seed, workspace, bytes, NULL, &allocator);
  free(workspace), free(phonemes);
  if (status != QCC_SUCCESS) return fprintf(stderr, "the voice gave status %d\n", status), 1;

  const int failed = write_wav(argv[1], speech.data, (uint32_t)speech.shape[3]);
  printf("%s: %.1f s\n", argv[1], (double)speech.shape[3] / RATE);
  free(speech.data);
  return failed;
}
