/* Classifies a photo with a saved ImageNet model, such as a ResNet.
 *
 *     wick export timm/resnet18.a1_in1k -o resnet.wick --labels labels.txt
 *     cc classify_photo.c $(pkg-config --cflags --libs wick) -lm -o classify_photo
 *     djpeg cat.jpg >cat.ppm
 *     ./classify_photo resnet.wick cat.ppm labels.txt
 */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wick.h>

enum { CHANNELS = 3, USUAL_SIDE = 224, LONGEST_SIDE = 1 << 15, SHOWN_CLASSES = 5 };

/* How ImageNet's models were trained: on the middle of the photo, with each channel normalized. */
static const double CROP = 0.875;
static const double MEAN[CHANNELS] = {0.485, 0.456, 0.406}, DEVIATION[CHANNELS] = {0.229, 0.224, 0.225};

typedef struct {
    long width, height, white;
    unsigned char *pixels;
} image;

static _Noreturn void fail(const char *path, const char *cause) {
    fprintf(stderr, "%s: %s\n", path, cause);
    exit(EXIT_FAILURE);
}

static FILE *open_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (file) return file;
    perror(path);
    exit(EXIT_FAILURE);
}

/* The header's next number, or 0 if it has none up to `most`. Takes the one blank that follows it. */
static long read_number(FILE *file, long most) {
    int next = fgetc(file);
    for (; isspace(next) || next == '#'; next = fgetc(file))
        if (next == '#')
            while (next != '\n' && next != '\r' && next != EOF) next = fgetc(file);
    long number = 0;
    for (; isdigit(next) && number <= most; next = fgetc(file)) number = 10 * number + next - '0';
    return isspace(next) && number <= most ? number : 0;
}

static image read_ppm(const char *path) {
    FILE *file = open_file(path);
    char magic[2];
    if (fread(magic, 1, 2, file) != 2 || memcmp(magic, "P6", 2) != 0) fail(path, "not a binary PPM file");
    image photo;
    photo.width = read_number(file, LONGEST_SIDE);
    photo.height = read_number(file, LONGEST_SIDE);
    photo.white = read_number(file, 255);
    if (!photo.width || !photo.height) fail(path, "the width and height must be from 1 to 32768");
    if (!photo.white) fail(path, "the channels must have 8 bits");
    size_t bytes = (size_t)photo.width * (size_t)photo.height * CHANNELS;
    photo.pixels = malloc(bytes);
    if (!photo.pixels) fail(path, "out of memory");
    if (fread(photo.pixels, 1, bytes, file) != bytes) fail(path, "the file is truncated");
    fclose(file);
    return photo;
}

/* The mean, from 0 to 1, of the pixels that the square of that side touches. */
static double average(const image *photo, int channel, double top, double left, double side) {
    double sum = 0, count = 0;
    for (long y = (long)top; (double)y < top + side; y++)
        for (long x = (long)left; (double)x < left + side; x++) {
            sum += photo->pixels[(y * photo->width + x) * CHANNELS + channel];
            count++;
        }
    return sum / count / (double)photo->white;
}

/* Scales the photo's middle into an array of [1, 3, height, width]. */
static void fill_input(const image *photo, wk_array *input) {
    double height = (double)input->sizes[2], width = (double)input->sizes[3];
    double step = CROP * fmin((double)photo->height / height, (double)photo->width / width);
    double top = ((double)photo->height - step * height) / 2;
    double left = ((double)photo->width - step * width) / 2;
    float *next = input->data;
    for (int channel = 0; channel < CHANNELS; channel++)
        for (int y = 0; y < input->sizes[2]; y++)
            for (int x = 0; x < input->sizes[3]; x++) {
                double value = average(photo, channel, top + step * y, left + step * x, step);
                *next++ = (float)((value - MEAN[channel]) / DEVIATION[channel]);
            }
}

static int64_t side_for(wk_size_info size) {
    return size.least > USUAL_SIDE ? size.least : size.most < USUAL_SIDE ? size.most : USUAL_SIDE;
}

/* `labels` has a line for each class. */
static void print_label(FILE *labels, int64_t index) {
    rewind(labels);
    int next = 0;
    for (int last = 0; index >= 0 && (next = fgetc(labels)) != EOF; last = next)
        if (next == '\r' || (next == '\n' && last != '\r'))
            index--;
        else if (index == 0 && !iscntrl(next))
            putchar(next);
    if (next == EOF && index > 0) fail("labels", "the file has fewer lines than the model has classes");
}

static void print_likeliest(float *logits, int64_t count, FILE *labels) {
    double largest = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++) largest = fmax(largest, logits[i]);
    for (int64_t i = 0; i < count; i++) total += exp(logits[i] - largest);
    for (int shown = 0; shown < SHOWN_CLASSES && shown < count; shown++) {
        int64_t best = 0;
        for (int64_t i = 1; i < count; i++)
            if (logits[i] > logits[best]) best = i;
        printf("%6.2f%%  %4lld  ", 100 * exp(logits[best] - largest) / total, (long long)best);
        if (labels) print_label(labels, best);
        putchar('\n');
        logits[best] = -INFINITY;
    }
}

int main(int count, char **arguments) {
    if (count != 3 && count != 4) fail("usage", "classify_photo MODEL.wick PHOTO.ppm [LABELS.txt]");
    const char *path = arguments[1];
    image photo = read_ppm(arguments[2]);
    FILE *labels = count == 4 ? open_file(arguments[3]) : NULL;

    wk_model *model;
    wk_error error;
    if (wk_model_open(path, 0, &model, &error) != WK_OK) fail(path, error.message);
    const wk_function_info *function = wk_model_function(model, 0);
    if (!function || function->input_count != 1 || function->inputs[0].rank != 4 ||
        function->output_count != 1 || function->outputs[0].rank != 2 || function->outputs[0].dtype != WK_F32)
        fail(path, "the model must take images, and give a float32 for each class");

    int64_t height = side_for(function->inputs[0].sizes[2]), width = side_for(function->inputs[0].sizes[3]);
    if (height > LONGEST_SIDE || width > LONGEST_SIDE) fail(path, "the model's images are too large");
    wk_array input = {.dtype = WK_F32, .rank = 4, .sizes = {1, CHANNELS, height, width}}, logits;
    input.data = malloc(sizeof(float) * (size_t)(CHANNELS * height * width));
    if (!input.data) fail(path, "out of memory");
    fill_input(&photo, &input);

    if (wk_model_run(model, NULL, 0, &input, &logits, &error) != WK_OK) fail(path, error.message);
    print_likeliest(logits.data, logits.sizes[0] ? logits.sizes[1] : 0, labels);

    wk_array_free(&logits);
    wk_model_close(model);
    free(input.data);
    free(photo.pixels);
    if (labels) fclose(labels);
    return EXIT_SUCCESS;
}
