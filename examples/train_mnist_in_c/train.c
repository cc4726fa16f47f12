/* Trains the network that export.py wrote. It needs only the C library. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mnist.h"

enum { BATCH = MNIST_TRAIN_LABELS_COUNT, PIXELS = 784, MOST = 60000 };

typedef struct {
  long count;
  uint8_t images[MOST][PIXELS], labels[MOST];
} Digits;

static Digits training, test;
static MNIST_ALIGNED mnist_state state;
static mnist_workspace workspace;

static void stop(const char *subject, const char *problem) {
  fprintf(stderr, "%s: %s\n", subject, problem);
  exit(1);
}

static void check(int status) {
  if (status != MNIST_OK) stop("mnist", mnist_error_message(status));
}

/* An IDX file of bytes starts with 0, 0, 8, the rank, and then each size as four bytes, the highest first. */
static long read_idx(const char *folder, const char *name, int rank, void *items, size_t item_bytes) {
  char path[4096];
  unsigned char header[16];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "rb");
  if (!file) stop(path, "cannot open it; if it ends in .gz, run gunzip on it first");
  if (fread(header, 4 + 4 * (size_t)rank, 1, file) != 1 || memcmp(header, "\0\0\10", 3) || header[3] != rank)
    stop(path, "not an unzipped IDX file of MNIST");
  const long count = header[4] || header[5] ? 0 : 256L * header[6] + header[7];
  if (count < BATCH || count > MOST) stop(path, "it must hold from 100 to 60000 digits");
  if (fread(items, item_bytes, (size_t)count, file) != (size_t)count || fgetc(file) != EOF)
    stop(path, "its length does not fit its header");
  fclose(file);
  return count;
}

static void read_digits(const char *folder, const char *images, const char *labels, Digits *digits) {
  digits->count = read_idx(folder, images, 3, digits->images, PIXELS);
  if (read_idx(folder, labels, 1, digits->labels, 1) != digits->count) stop(labels, "not one label for each image");
}

static double train_one_epoch(void) {
  static long order[MOST];
  static uint8_t images[BATCH][PIXELS], labels[BATCH];
  for (long i = 0; i < training.count; i++) {
    const long j = (long)(rand() / (RAND_MAX + 1.0) * (double)(i + 1));
    order[i] = order[j];
    order[j] = i;
  }
  const long steps = training.count / BATCH;
  double total = 0;
  for (long step = 0; step < steps; step++) {
    for (int i = 0; i < BATCH; i++) {
      memcpy(images[i], training.images[order[step * BATCH + i]], PIXELS);
      labels[i] = training.labels[order[step * BATCH + i]];
    }
    float loss;
    check(mnist_train(&state, &workspace, (const uint8_t *)images, labels, &loss));
    total += (double)loss;
  }
  return total / (double)steps;
}

static double accuracy(void) {
  long right = 0;
  for (long start = 0; start < test.count; start += BATCH) { /* A last short batch is filled up with blank images. */
    uint8_t digits[BATCH];
    check(mnist_classify(&state, &workspace, (const uint8_t *)test.images + start * PIXELS, digits));
    for (int i = 0; i < BATCH && start + i < test.count; i++) right += digits[i] == test.labels[start + i];
  }
  return (double)right / (double)test.count;
}

int main(int count, char **arguments) {
  const int epochs = count > 2 ? atoi(arguments[2]) : 10;
  if (count < 2 || count > 4 || epochs < 1) stop("usage", "train FOLDER_OF_IDX_FILES [EPOCHS [TRAINED.safetensors]]");
  read_digits(arguments[1], "train-images-idx3-ubyte", "train-labels-idx1-ubyte", &training);
  read_digits(arguments[1], "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte", &test);

  check(mnist_init(&state));
  for (int epoch = 1; epoch <= epochs; epoch++) {
    const double loss = train_one_epoch();
    printf("epoch %d: loss %.4f, test accuracy %.4f\n", epoch, loss, accuracy());
    fflush(stdout);
    state.optimizer_lr *= 0.9f;
  }

  if (count == 4) {
    FILE *file = fopen(arguments[3], "wb");
    if (!file || !fwrite(mnist_state_header, sizeof mnist_state_header, 1, file) ||
        !fwrite(&state, sizeof state, 1, file) || fclose(file))
      stop(arguments[3], "cannot write it");
  }
  return 0;
}
