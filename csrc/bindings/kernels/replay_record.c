/* Runs a replay's jobs on one thread and times each task, so that a benchmark can work out how long
 * the replay would take on more cores than the machine has. */
#include "replay.h"
#include "pool_replay.h"

typedef struct {
    double started, seconds, threads, task;
} task_record;

static _Thread_local struct {
    task_record *rows;
    size_t count, capacity;
    bool out_of_memory;
} tasks;

static void append(task_record row) {
    if (tasks.count == tasks.capacity) {
        size_t capacity = 2 * tasks.capacity + (1 << 16);
        task_record *rows = realloc(tasks.rows, capacity * sizeof row);
        tasks.out_of_memory |= !rows;
        if (!rows) return;
        tasks.rows = rows, tasks.capacity = capacity;
    }
    tasks.rows[tasks.count++] = row;
}

/* Each task runs as the worker whose share it is, so it repeats what that worker would repeat. */
static void run_and_time(int threads, int64_t count, pk_task *run, void *context) {
    double started = monotonic_seconds();
    for (int worker = 0; worker < threads; worker++)
        for (int64_t task = pk_share_start(count, threads, worker);
             task < pk_share_start(count, threads, worker + 1); task++) {
            run(context, task, worker);
            double ended = monotonic_seconds();
            append((task_record){started, ended - started, threads, (double)task});
            started = ended;
        }
}

void start_recording(void) {
    pk_divert_jobs(run_and_time);
}

PyObject *recorded_tasks(void) {
    npy_intp shape[] = {(npy_intp)tasks.count, sizeof(task_record) / sizeof(double)};
    PyObject *array =
        tasks.out_of_memory ? PyErr_NoMemory() : PyArray_SimpleNew(2, shape, NPY_FLOAT64);
    if (array && tasks.count)
        memcpy(PyArray_DATA((PyArrayObject *)array), tasks.rows, tasks.count * sizeof(task_record));
    return array;
}

void stop_recording(void) {
    pk_divert_jobs(NULL);
    free(tasks.rows);
    memset(&tasks, 0, sizeof tasks);
}
