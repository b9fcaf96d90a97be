/* Fourier transforms along one axis. */
#include "kernels/family.h"
#include "base/numbers.h"
#include "kernels/fft/fft.h"
#include "kernels/index/along.h"
#include <inttypes.h>
#include <math.h>

/* The second attribute is `inverse` for fft, and the length for irfft. */
enum { AXIS, OPTION };

static bool accepts(wk_op op) { return op >= WK_OP_fft && op <= WK_OP_irfft; }

/* Array 0 is the operand, and 1 the result. */
static bool is_complex(wk_op op, int array) { return op != (array ? WK_OP_irfft : WK_OP_rfft); }

static wk_status refuse(const wk_typing *typing, const char *problem) {
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s %s", typing->name,
                   wk_shape_text(&typing->operands[0]->shape).text, problem);
}

static wk_status infer(const wk_typing *typing) {
    wk_node *node = typing->node;
    const wk_shape *operand = &typing->operands[0]->shape;
    const int skipped = is_complex(node->op, 0), added = is_complex(node->op, 1),
              rank = operand->rank - skipped;
    WK_TRY(wk_unify_dtypes(typing, 0, WK_F32));
    WK_TRY(wk_expect_attributes(typing, node->op == WK_OP_rfft ? 1 : 2));
    const int64_t axis = node->attributes[AXIS];
    if (axis < 0 || axis >= rank) return refuse(typing, "lacks the axis");
    if (skipped && operand->sizes[0] != 2) return refuse(typing, "does not start with two parts");
    if (added + rank > WK_MAX_RANK) return refuse(typing, "leaves no dimension for the parts");
    if (node->op == WK_OP_fft && node->attributes[OPTION] != 0 && node->attributes[OPTION] != 1)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: `inverse` is neither 0 nor 1", typing->name);
    const int64_t size = operand->sizes[skipped + axis], length = added ? size : node->attributes[OPTION];
    if (length < 1 || length > WK_LONGEST_FFT)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the length %" PRId64 " is not from 1 to %d",
                       typing->name, length, WK_LONGEST_FFT);
    if (!added && size != length / 2 + 1) return refuse(typing, "is not half of a spectrum of that length");
    node->shape = (wk_shape){added + rank, {2}};
    for (int d = 0; d < rank; d++) node->shape.sizes[added + d] = operand->sizes[skipped + d];
    node->shape.sizes[added + axis] = skipped ? length : length / 2 + 1;
    return WK_OK;
}

/* Any strides will do, those of overlapping frames and of interleaved parts included. */
static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    if (choice->wish) kernel->layouts[1] = *choice->wish;
}

static int64_t length_of(const wk_kernel *kernel) {
    const wk_node *node = kernel->node;
    if (node->op == WK_OP_irfft) return node->attributes[OPTION];
    return kernel->arrays[0]->shape.sizes[is_complex(node->op, 0) + node->attributes[AXIS]];
}

static wk_cost cost(const wk_kernel *kernel) {
    double reals = (double)wk_shape_count(&kernel->arrays[kernel->node->op == WK_OP_irfft]->shape);
    return wk_cost_of(kernel, 2.5 * reals * log2((double)length_of(kernel)));
}

typedef struct {
    const wk_fft *fft;
    const wk_step_call *call;
} transforming;

static void transform_units(const void *context, int64_t first, int64_t end, int worker) {
    const wk_fft *fft = ((const transforming *)context)->fft;
    const wk_step_call *call = ((const transforming *)context)->call;
    const wk_fft_kernels *kernels = wk_fft_kernels_for(fft->dtype, call->workspace.target.isa);
    const int64_t width = fft->is_folded ? 1 : kernels->lanes, bytes = wk_dtype_size(fft->dtype);
    for (int64_t unit = first; unit < end; unit++) {
        const int64_t line = unit % fft->units_across * width;
        int64_t from = line * fft->operand.lane, to = line * fft->result.lane,
                rest = unit / fft->units_across;
        for (int d = fft->lines.rank; d-- > 0; rest /= fft->lines.sizes[d]) {
            from += rest % fft->lines.sizes[d] * fft->operand_lines.strides[d];
            to += rest % fft->lines.sizes[d] * fft->result_lines.strides[d];
        }
        kernels->transform(fft, (const char *)call->addresses[0] + from * bytes,
                           (char *)call->addresses[1] + to * bytes, (int)wk_min(width, fft->width - line),
                           wk_worker_scratch(&call->workspace, worker));
    }
}

static bool run(const void *plan, wk_step_call *call) {
    const wk_fft *fft = plan;
    wk_share_units(&call->workspace, wk_shape_count(&fft->lines) * fft->units_across, 16 * fft->padded,
                   transform_units, &(transforming){fft, call});
    return true;
}

/* Leaves out the parts, the axis and dimensions of size 1. */
static wk_fft_strides split_layout(const wk_kernel *kernel, int array, wk_shape *lines, wk_map *starts) {
    const wk_shape *shape = &kernel->arrays[array]->shape;
    const int64_t *strides = kernel->layouts[array].strides;
    const int first = is_complex(kernel->node->op, array), axis = first + (int)kernel->node->attributes[AXIS];
    lines->rank = 0;
    for (int d = first; d < shape->rank; d++) {
        if (d == axis || shape->sizes[d] == 1) continue;
        starts->strides[lines->rank] = strides[d];
        lines->sizes[lines->rank++] = shape->sizes[d];
    }
    return (wk_fft_strides){.point = strides[axis], .part = first ? strides[0] : 0};
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const wk_node *node = kernel->node;
    wk_fft *fft = WK_NEW(arena, wk_fft, 1);
    fft->dtype = node->dtype;
    fft->kind = (wk_fft_kind)(node->op - WK_OP_fft);
    fft->is_inverse = node->op == WK_OP_fft ? node->attributes[OPTION] : node->op == WK_OP_irfft;
    fft->length = length_of(kernel);
    fft->operand = split_layout(kernel, 0, &fft->lines, &fft->operand_lines);
    fft->result = split_layout(kernel, 1, &fft->lines, &fft->result_lines);
    wk_fft_plan(fft, target.isa, arena);
    return (wk_work){run, fft, fft->scratch};
}

const wk_family wk_fft_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
