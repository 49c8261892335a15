/* Fits a + b x + c x² + d x³ to sin(πx) by SGD. It has the bits of `train`. */
#include <math.h>
#include <meshd.h>
#include <string.h>

#define SAMPLES 256
#define OP_SET_LR 3

static float *params, *lr, *inv, *xs, *ys, *loss;
static uint32_t *steps_per_task;

void launch(meshd_ctx *ctx) {
    params = meshd_array(ctx, "params", MESHD_F32, 4, 0x00);
    lr = meshd_array(ctx, "lr", MESHD_F32, 1, 0x10);
    steps_per_task = meshd_array(ctx, "steps_per_task", MESHD_U32, 1, 0x14);
    inv = meshd_array(ctx, "inv", MESHD_F32, 1, 0x18);
    xs = meshd_array(ctx, "x", MESHD_F32, SAMPLES, 0x100);
    ys = meshd_array(ctx, "y", MESHD_F32, SAMPLES, 0x500);
    loss = meshd_array(ctx, "loss", MESHD_F32, SAMPLES, 0x900);
}

/* On [-1, 1] by its series, since libm's last bit differs between machines. */
static double sin_pi(double x) {
    double u = M_PI * (x > 0.5 ? 1 - x : x < -0.5 ? -1 - x : x), s = 1;
    for (int k = 11; k > 0; k--) s = 1 - (u * u) / (2 * k * (2 * k + 1)) * s;
    return u * s;
}

void init(meshd_ctx *ctx) {
    for (int i = 0; i < SAMPLES; i++) {
        xs[i] = -1 + (float)(2 * i) / 255;
        ys[i] = (float)sin_pi(xs[i]);
    }
    *lr = 0.005f;
    *steps_per_task = 64;
    *inv = 1 / (float)(MESHD_LANES * ctx->size);
}

void step(meshd_ctx *ctx) {
    float a = params[0], b = params[1], c = params[2], d = params[3];
    float terms[5][MESHD_LANES], sums[5];
    for (unsigned lane = 0; lane < MESHD_LANES; lane++) {
        unsigned sample = (8 * lane + ctx->size * ctx->step + ctx->rank) % SAMPLES;
        float x = xs[sample], x2 = x * x, x3 = x2 * x;
        float e = a + b * x + c * x2 + d * x3 - ys[sample], g = 2 * e;
        terms[0][lane] = e * e;
        terms[1][lane] = g;
        terms[2][lane] = g * x;
        terms[3][lane] = g * x2;
        terms[4][lane] = g * x3;
    }
    for (int i = 0; i < 5; i++) sums[i] = meshd_warp_sum(terms[i]);
    meshd_allreduce(ctx, MESHD_SUM, MESHD_F32, sums, 5);

    for (int i = 0; i < 4; i++) params[i] -= *lr * sums[i + 1] * *inv;
    meshd_metric(ctx, "loss", loss[ctx->step % SAMPLES] = sums[0] * *inv);
}

uint32_t task(meshd_ctx *ctx, uint32_t op, uint32_t arg) {
    if (op != OP_SET_LR) return MESHD_R_BAD_OP;
    memcpy(lr, &arg, sizeof *lr);
    return MESHD_R_NONE;
}
