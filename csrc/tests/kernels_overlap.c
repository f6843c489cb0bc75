/* Random launches over one small workspace, run side by side wherever their footprints allow. They
 * must give what they give in order, and ThreadSanitizer sees any byte that a footprint misses. */
#include <sched.h>
#include <string.h>

#include "expect.h"
#include "footprint.h"
#include "pool_replay.h"

enum { WORDS = 4096, LAUNCHES = 200, MAX_LENGTH = 70 };

typedef struct {
    pk_tensor out, in;
    pk_call call;
} launch;

static int64_t workspace[WORDS];
static launch launches[LAUNCHES];

static int64_t *element(const pk_tensor *t, int64_t i) {
    return (int64_t *)t->data + i * t->strides[0];
}

static void to_scratch(void *context, int64_t i, int worker) {
    const pk_call *call = context;
    EXPECT(worker < call->threads);
    ((int64_t *)call->scratch)[i] = *element(call->in, i) + i;
    if (i % 16 == 3) sched_yield();
}

static void from_scratch(void *context, int64_t i, int worker) {
    const pk_call *call = context;
    (void)worker;
    *element(call->out, i) = (*element(call->out, i) * 3 + ((int64_t *)call->scratch)[i]) % 1000003;
}

static void run_launch(void *first, int64_t task, int worker) {
    pk_call *call = &((launch *)first)[task].call;
    (void)worker;
    pk_parallel(call->threads, call->in->shape[0], to_scratch, call);
    pk_parallel(call->threads, call->in->shape[0], from_scratch, call);
}

/* A launch's three ranges lie in different thirds of the workspace, which take turns. */
static pk_tensor random_tensor(int third, int64_t length, int64_t stride) {
    const int margin = 2 * MAX_LENGTH, start = third % 3 * (WORDS / 3) + margin;
    return (pk_tensor){
        workspace + start + rand() % (WORDS / 3 - 2 * margin), PK_I64, 1, {length}, {stride}};
}

static size_t scratch_bytes(const launch *it) {
    return it->in.shape[0] * sizeof(int64_t);
}

static void overlapped_launches_give_the_same(int team) {
    static const int strides[] = {1, 2, -1, -2, 0};
    static int64_t expected[WORDS];
    for (launch *it = launches; it < launches + LAUNCHES; it++) {
        const int length = 1 + rand() % MAX_LENGTH, third = rand() % 3;
        it->out = random_tensor(third, length, strides[rand() % 4]);
        it->in = random_tensor(third + 1, length, strides[rand() % 5]);
        it->call = (pk_call){.out = &it->out, .in = &it->in, .n_out = 1, .n_in = 1, .threads = 1};
        it->call.scratch = random_tensor(third + 2, length, 1).data;
    }
    memset(workspace, 0, sizeof workspace);
    for (int i = 0; i < LAUNCHES; i++) run_launch(launches, i, 0);
    memcpy(expected, workspace, sizeof workspace);

    memset(workspace, 0, sizeof workspace);
    int stages = 0;
    for (launch *first = launches, *it = first; first < launches + LAUNCHES; first = it, stages++) {
        pk_footprint used = {0};
        for (; it < launches + LAUNCHES && pk_footprint_add(&used, &it->call, scratch_bytes(it));
             it++)
            it->call.threads = 1 + rand() % team;
        pk_overlap(team, 2 + rand() % (team - 1), it - first, run_launch, first);
    }
    EXPECT(memcmp(expected, workspace, sizeof workspace) == 0);
    EXPECT(stages > LAUNCHES / 20 && stages < LAUNCHES / 2);
}

int main(void) {
    srand(1);
    overlapped_launches_give_the_same(2);
    overlapped_launches_give_the_same(16);
    overlapped_launches_give_the_same(64);
    return 0;
}
