/* while_loop and scan, over any host's objects. After a failure, which false or NULL stands for, the host has
 * the reason. */
#ifndef WK_FUNCTION_ITERATION_H
#define WK_FUNCTION_ITERATION_H

#include <stdbool.h>
#include <stdint.h>

/* Objects that these give come with a reference. */
typedef struct {
    void (*release)(void *object); /* accepts NULL */
    /* Leaves the outputs that it has made, also on failure, in places that were NULL. */
    bool (*call)(void *body, void *const *inputs, int count, void **outputs, int output_count);
    bool (*is_true)(void *object, bool *truth);
    void *(*row)(void *array, int64_t row);
    /* Makes `*whole` if it is NULL. `rows` is -1 while that is not known. */
    bool (*stack)(void **whole, int64_t rows, int64_t row, void *part);
} wk_iteration_host;

/* The body's inputs and outputs both start with the carried values. The caller puts a reference in each
 * input and NULL in all other places, and afterwards releases whatever is in any of them. */
typedef struct {
    const wk_iteration_host *host;
    void *body;
    void **inputs;
    void **results, **spare; /* one for each output; and at least one spare */
    int input_count, output_count, carried;
} wk_iteration;

/* All outputs are carried. The results are their last values, or with `stacks`, all but their first. */
bool wk_repeat(const wk_iteration *self, void *condition, bool stacks);

/* The rows of the `arrays` follow the carried values among the inputs. The other outputs are stacked. */
bool wk_scan_rows(const wk_iteration *self, void *const *arrays, int array_count, int64_t rows);

#endif
