/* Layer normalisation over the last axis, on tensors that it reads through the C API. It touches no
 * Python object, so threads run it side by side even where there is a GIL. */
#include <math.h>
#include <pyobjpreserve.h>

enum { MOST_TENSORS = 7, LANES = 16 };

typedef struct {
    pobj_object *storages[MOST_TENSORS];
    float *data[MOST_TENSORS];
    int64_t rows, width; /* of the first tensor */
} operands;

int layer_norm_setup(void) { return pobj_import(); }

/* Each letter of `forms` says how many floats a tensor must have: Whole, a Row's, or a Column's. */
static int open_tensors(operands *all, const char *forms, pobj_object *const *tensors)
{
    for (int i = 0; forms[i]; i++) {
        pobj_tensor_view view;
        int status = pobj_tensor_read(tensors[i], &view);
        if (status != POBJ_OK)
            return status;
        all->storages[i] = view.storage;
        all->data[i] = view.data;
        int64_t size = 1;
        for (int axis = view.ndim; axis--; size *= view.shape[axis])
            if (view.shape[axis] > 1 && view.strides[axis] != size * (int64_t)sizeof(float))
                return POBJ_ERR_TYPE;
        if (view.dtype != POBJ_FLOAT32 || !view.ndim || !size)
            return POBJ_ERR_TYPE;
        if (i == 0)
            all->rows = size / (all->width = view.shape[view.ndim - 1]);
        if (size != (forms[i] == 'R' ? 1 : all->rows) * (forms[i] == 'C' ? 1 : all->width))
            return POBJ_ERR_TYPE;
    }
    return POBJ_OK;
}

static int close_tensors(operands *all, int first_written, int status)
{
    for (int i = 0; i < MOST_TENSORS; i++) {
        if (i >= first_written && status == POBJ_OK && all->storages[i])
            pobj_storage_mark_written(all->storages[i]);
        pobj_release(all->storages[i]);
    }
    return status;
}

/* The mean of a[i] * b[i], or of a[i] if b is NULL, in lanes that the compiler can vectorise. */
static inline float mean_of(const float *a, const float *b, int64_t count)
{
    float lanes[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += a[i + lane] * (b ? b[i + lane] : 1);
    for (; i < count; i++)
        total += a[i] * (b ? b[i] : 1);
    for (int lane = 0; lane < LANES; lane++)
        total += lanes[lane];
    return total / (float)count;
}

/* Reads x, gain and bias. Writes y, the normalised x, and each row's 1 / deviation. A status. */
int layer_norm_forward(pobj_object *const *tensors, float epsilon)
{
    operands all = {0};
    int status = open_tensors(&all, "WRRWWC", tensors);
    for (int64_t row = 0, width = all.width; status == POBJ_OK && row < all.rows; row++) {
        const float *x = all.data[0] + row * width, *gain = all.data[1], *bias = all.data[2];
        float *y = all.data[3] + row * width, *unit = all.data[4] + row * width;
        float mean = mean_of(x, NULL, width);
        for (int64_t i = 0; i < width; i++)
            unit[i] = x[i] - mean;
        float scale = all.data[5][row] = 1 / sqrtf(mean_of(unit, unit, width) + epsilon);
        for (int64_t i = 0; i < width; i++)
            y[i] = (unit[i] *= scale) * gain[i] + bias[i];
    }
    return close_tensors(&all, 3, status);
}

/* Reads y's gradient, the gain, and the last two results of forward. Writes x's gradient, and adds
 * to those of the gain and the bias. A status. */
int layer_norm_backward(pobj_object *const *tensors)
{
    operands all = {0};
    int status = open_tensors(&all, "WRWCWRR", tensors);
    for (int64_t row = 0, width = all.width; status == POBJ_OK && row < all.rows; row++) {
        const float *dy = all.data[0] + row * width, *unit = all.data[2] + row * width;
        float *dx = all.data[4] + row * width, scale = all.data[3][row];
        for (int64_t i = 0; i < width; i++) {
            dx[i] = dy[i] * all.data[1][i];
            all.data[5][i] += dy[i] * unit[i];
            all.data[6][i] += dy[i];
        }
        float mean = mean_of(dx, NULL, width), along = mean_of(dx, unit, width);
        for (int64_t i = 0; i < width; i++)
            dx[i] = (dx[i] - mean - unit[i] * along) * scale;
    }
    return close_tensors(&all, 4, status);
}
