/* The public calls on models, and files that are damaged in every place. */
#include "compiler/cache.h"
#include "model_bytes.h"
#include <glob.h>
#include <pthread.h>

#define SAMPLE(name) WK_TEST_FOLDER "/export/version_1/" name ".wick"
#define SAMPLE_2(name) WK_TEST_FOLDER "/export/version_2/" name ".wick"

static wk_error error;

#define SUCCEEDS(call) CHECK((call) == WK_OK, "%s", error.message)
#define FAILS(call, expected, text)                                                                          \
    CHECK((call) == (expected) && error.status == (expected) && strstr(error.message, text), "%s",           \
          error.message)

static size_t read_file(const char *path, unsigned char *bytes, size_t room) {
    FILE *file = fopen(path, "rb");
    CHECK(file, "%s is missing", path);
    size_t size = fread(bytes, 1, room, file);
    CHECK(size < room && fclose(file) == 0, "%s is too large", path);
    return size;
}

static wk_model *opened(const char *path) {
    wk_model *model;
    SUCCEEDS(wk_model_open(path, 2, &model, &error));
    return model;
}

static void test_descriptions(void) {
    wk_model *model = opened(SAMPLE("indexing"));
    const wk_function_info *info = wk_model_function(model, wk_model_find(model, "forward"));
    CHECK(wk_model_function_count(model) == 1 && info->input_count == 2 && info->output_count == 4, "counts");
    const wk_array_info *positions = &info->inputs[1];
    const wk_size_info *rows = &positions->sizes[0], *columns = &positions->sizes[1];
    CHECK(positions->dtype == WK_I64 && positions->rank == 2, "%s", positions->name);
    CHECK(*rows->name && rows->least == 1 && rows->most == 1000, "%s", rows->name);
    CHECK(!*columns->name && columns->least == 3 && columns->most == 3, "%s", columns->name);
    CHECK(!wk_model_function(model, 1) && !wk_model_function(model, -1) && !wk_model_function(NULL, 0) &&
              wk_model_find(model, "other") == -1 && wk_model_find(model, NULL) == -1 &&
              wk_model_find(NULL, "forward") == -1,
          "a function that is not there is found");
    wk_model_close(model);
}

static void test_bad_arguments(void) {
    wk_model *model, *other = opened(SAMPLE("state"));
    FAILS(wk_model_open(NULL, 0, &model, &error), WK_BAD_ARGUMENT, "NULL");
    FAILS(wk_model_open(SAMPLE("state"), 0, NULL, &error), WK_BAD_ARGUMENT, "no place");
    FAILS(wk_model_open(SAMPLE("state"), -1, &model, &error), WK_BAD_ARGUMENT, "threads");
    FAILS(wk_model_open(SAMPLE("missing"), 0, &model, &error), WK_BAD_FILE, "No such file");
    FAILS(wk_model_open(WK_TEST_FOLDER, 0, &model, &error), WK_BAD_FILE, "directory");
    CHECK(wk_model_open(__FILE__, 0, &model, NULL) == WK_BAD_FILE && !model, "a C file opens");
    wk_model_close(NULL);
    wk_state_free(NULL);
    wk_array_free(NULL);

    model = opened(SAMPLE("state"));
    wk_state *state, *foreign;
    FAILS(wk_state_new(NULL, &state, &error), WK_BAD_ARGUMENT, "NULL");
    SUCCEEDS(wk_state_new(model, &state, &error));
    SUCCEEDS(wk_state_new(other, &foreign, &error));
    float data[9] = {0};
    wk_array input = {WK_F32, 2, {2, 4}, data}, output;
    FAILS(wk_model_run(NULL, state, 0, &input, &output, &error), WK_BAD_ARGUMENT, "no function");
    FAILS(wk_model_run(model, state, 1, &input, &output, &error), WK_BAD_ARGUMENT, "no function 1");
    FAILS(wk_model_run(model, NULL, 0, &input, &output, &error), WK_BAD_ARGUMENT, "needs a state");
    FAILS(wk_model_run(model, foreign, 0, &input, &output, &error), WK_BAD_ARGUMENT, "for this model");
    FAILS(wk_model_run(model, state, 0, NULL, &output, &error), WK_BAD_ARGUMENT, "NULL");
    FAILS(wk_model_run(model, state, 0, &input, NULL, &error), WK_BAD_ARGUMENT, "NULL");
    wk_array own;
    for (int i = 0; wk_state_array(state, i, &own) && own.rank != 2; i++) {
    }
    const struct {
        wk_array input;
        wk_status status;
        const char *text;
    } cases[] = {{{WK_F64, 2, {1, 4}, data}, WK_BAD_DTYPE, "must be f32, not f64"},
                 {{(wk_dtype)99, 2, {2, 4}, data}, WK_BAD_DTYPE, "an unknown type"},
                 {{WK_F32, 99, {2, 4}, data}, WK_BAD_SHAPE, "2 dimensions, not 99"},
                 {{WK_F32, 2, {2, 3}, data}, WK_BAD_SHAPE, "must be 4, not 3"},
                 {{WK_F32, 2, {-2, 4}, data}, WK_BAD_SHAPE, "at least"},
                 {{WK_F32, 2, {INT64_MAX, 4}, data}, WK_BAD_SHAPE, "at most 1000"},
                 {{WK_F32, 2, {2, 4}, NULL}, WK_BAD_ARGUMENT, "NULL or misaligned"},
                 {{WK_F32, 2, {2, 4}, (char *)data + 1}, WK_BAD_ARGUMENT, "NULL or misaligned"},
                 {own, WK_BAD_ARGUMENT, "lies in the state"}};
    for (int i = 0; i < WK_COUNT_OF(cases); i++) {
        FAILS(wk_model_run(model, state, 0, &cases[i].input, &output, &error), cases[i].status,
              cases[i].text);
        CHECK(!output.data, "case %d has an output", i);
    }
    SUCCEEDS(wk_model_run(model, state, 0, &input, &output, NULL));
    wk_model_close(model);
    wk_model_close(other);
    wk_state_free(state);
    wk_state_free(foreign);
    wk_array_free(&output);
    wk_array_free(&output);
}

/* The model writes the sum of its input's rows into the next of two rows, and gives twice those. */
static void *converse(void *model) {
    static atomic_int conversations;
    for (int turn = 0; turn < 50; turn++) {
        wk_state *state;
        wk_error failure;
        CHECK(wk_state_new(model, &state, &failure) == WK_OK, "%s", failure.message);
        int number = ++conversations, rows = 1 + number % 7;
        float data[7 * 4];
        for (int i = 0; i < rows * 4; i++) data[i] = (float)number;
        wk_array input = {WK_F32, 2, {rows, 4}, data}, output;
        for (int call = 0; call < 2; call++) {
            CHECK(wk_model_run(model, state, 0, &input, &output, &failure) == WK_OK, "%s", failure.message);
            for (int i = 0; i < 8; i++)
                CHECK(((float *)output.data)[i] == (float)(i / 4 <= call ? 2 * rows * number : 0),
                      "element %d of call %d", i, call);
            wk_array_free(&output);
        }
        CHECK(wk_model_run(model, state, 0, &input, &output, &failure) == WK_BAD_VALUE &&
                  strstr(failure.message, "index 2"),
              "%s", failure.message);
        wk_state_free(state);
    }
    return NULL;
}

static void test_threads(void) {
    wk_model *model = opened(SAMPLE("state"));
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], NULL, converse, model) == 0, "no thread");
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    wk_model_close(model);
}

static unsigned char file[1 << 16];

/* Each allocation fails once for each chain of calls that reaches it. */
static void test_allocations(const char *path) {
    size_t size = read_file(path, file, sizeof file);
    for (int before = -1, chains = wk_fail_new_allocations(false); chains > before;) {
        before = chains;
        (void)wk_cache_reset(0);
        (void)wk_fail_new_allocations(true);
        wk_status status = load_and_run(file, size, &error);
        chains = wk_fail_new_allocations(false);
        CHECK(status == WK_OK || (status == WK_NO_MEMORY && chains > before), "%s: %s", path, error.message);
    }
}

static void test_damage(const char *path) {
    size_t size = read_file(path, file, sizeof file);
    SUCCEEDS(load_and_run(file, size, &error));
    for (size_t length = 1; length < size; length++)
        FAILS(load_and_run(file, length, &error), WK_BAD_FILE, "truncated");
    FAILS(load_and_run(file, size + 1, &error), WK_BAD_FILE, "too long");
    static unsigned char damaged[sizeof file];
    int survivors = 0;
    for (size_t place = 0; place < size; place++) {
        memcpy(damaged, file, size);
        damaged[place] ^= (unsigned char)(1 << random_between(0, 7));
        FAILS(load_and_run(damaged, size, &error), WK_BAD_FILE, "the file");
        mend_checksum(damaged, size);
        survivors += load_and_run(damaged, size, &error) == WK_OK;
    }
    CHECK(survivors > 0 && survivors < (int)size, "%d files with a mended checksum ran", survivors);
}

/* Each of these once crashed the library, or made a sanitizer report. */
static void test_findings(void) {
    glob_t found;
    CHECK(glob(WK_TEST_FOLDER "/export/findings/*.wick", 0, NULL, &found) == 0, "there are none");
    FOR_EACH_ISA(isa) {
        SUCCEEDS(wk_settings_override(wk_isa_name(isa), NULL, &error));
        for (size_t i = 0; i < found.gl_pathc; i++) {
            size_t size = read_file(found.gl_pathv[i], file, sizeof file);
            mend_checksum(file, size);
            (void)load_and_run(file, size, &error);
        }
    }
    globfree(&found);
}

int main(void) {
    test_descriptions();
    test_bad_arguments();
    test_threads();
    test_allocations(SAMPLE("state"));
    test_allocations(SAMPLE("over_rows"));
    test_allocations(SAMPLE("loop"));
    test_allocations(SAMPLE("random"));
    test_allocations(SAMPLE_2("int4"));
    test_damage(SAMPLE("state"));
    test_damage(SAMPLE("branch"));
    test_findings();
    return 0;
}
