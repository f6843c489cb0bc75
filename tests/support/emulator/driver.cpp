/* A stand-in for libcuda, over host memory: its GPUs, contexts, streams and events. It is built as
 * one source with driver_memory.cpp and driver_launches.cpp, which follow it.
 *
 * It is stricter than the real one: work must come with a current context, on a stream that it
 * knows, and a download arrives only when the host waits. */
#include <algorithm>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <sys/mman.h>
#include <vector>

#include "emulator.h"

/* For tests to set. */
extern "C" {
int backwards;       /* blocks and threads run from the last */
int behind;          /* work runs as late as it may: when the host waits for it */
int default_streams; /* the null and the legacy stream are accepted */
int gpu_mebibytes = 16 << 10, has_virtual_memory = 1;

/* For tests to read. `waits` counts those for a stream or an event. */
int waits, kernel_launches, graph_launches, downloads, pageable_copies;
int live_handles, used_mebibytes;
}

namespace {

enum { GPUS = 4, ERROR = 1, OUT_OF_MEMORY = 2, NOT_READY = 600 };

/* Events read a model's clock, which is the same on every run and no GPU's. The host takes longer
 * to queue a piece of work than a kernel takes to run, as is true of small kernels. */
enum { MICROSECONDS_TO_QUEUE = 5, MICROSECONDS_PER_KERNEL = 1 };
uint64_t host_time;

using Work = std::function<int()>;

struct Download {
    void *to;
    std::string bytes;
};

struct Stream {
    std::deque<Work> queue;
    uint64_t queued = 0, done = 0; /* counts of work */
    uint64_t time = 0;
    std::vector<Download> downloads;
} arena_stream, legacy_stream;

struct Event {
    bool timed;
    Stream *stream = nullptr;
    uint64_t position = 0, time = 0;
};

struct Context {
} primary_contexts[GPUS];

std::recursive_mutex one_at_a_time;
std::vector<Stream *> streams = {&arena_stream, &legacy_stream};
thread_local std::vector<Context *> contexts;
thread_local const char *last_error;

int fail(const char *why, int status = ERROR) {
    last_error = why;
    return status;
}

#define REQUIRE(condition)                                                                         \
    if (!(condition)) return fail("the emulator requires " #condition)
#define IN_CONTEXT                                                                                 \
    std::lock_guard<std::recursive_mutex> lock(one_at_a_time);                                     \
    REQUIRE(!contexts.empty())
#define ON_STREAM(stream)                                                                          \
    IN_CONTEXT;                                                                                    \
    if (default_streams && (uintptr_t)stream <= 1) stream = &legacy_stream;                        \
    REQUIRE(std::count(streams.begin(), streams.end(), stream))

int run_until(Stream *stream, uint64_t position) {
    int first_failure = 0;
    while (stream->done < position) {
        const Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        stream->done++;
        if (int status = work(); !first_failure) first_failure = status;
    }
    return first_failure;
}

int enqueue(Stream *stream, Work work) {
    host_time += MICROSECONDS_TO_QUEUE;
    stream->queue.push_back([stream, work = std::move(work), earliest = host_time] {
        stream->time = std::max(stream->time, earliest);
        return work();
    });
    stream->queued++;
    return behind ? 0 : run_until(stream, stream->queued);
}

int wait_until(Stream *stream, uint64_t position) {
    const int status = run_until(stream, position);
    for (const Download &it : stream->downloads) memcpy(it.to, it.bytes.data(), it.bytes.size());
    stream->downloads.clear();
    host_time = std::max(host_time, stream->time);
    return status;
}

bool is_idle() {
    return std::all_of(streams.begin(), streams.end(),
                       [](Stream *it) { return it->queue.empty(); });
}

bool has_happened(const Event *event) {
    return !event->stream || event->stream->done >= event->position;
}

template <typename T> int create(T **handle, T value) {
    IN_CONTEXT;
    *handle = new T(std::move(value));
    live_handles++;
    return 0;
}

template <typename T> int destroy(T *handle) {
    IN_CONTEXT;
    delete handle;
    live_handles--;
    return 0;
}

} // namespace

extern "C" {

void *emulated_stream = &arena_stream;

/* Runs all that is queued, as a GPU would have done sooner or later. */
int emulated_catch_up() {
    std::lock_guard<std::recursive_mutex> lock(one_at_a_time);
    for (Stream *stream : streams)
        if (int status = wait_until(stream, stream->queued)) return status;
    return 0;
}

int cuInit(unsigned flags) {
    REQUIRE(!flags);
    return 0;
}

int cuGetErrorName(int, const char **name) {
    *name = last_error;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = GPUS;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    REQUIRE(ordinal >= 0 && ordinal < GPUS);
    *device = ordinal;
    return 0;
}

int cuDeviceGetName(char *name, int room, int) {
    strncpy(name, "emulated", room);
    return 0;
}

/* Compute capability 8.0, and so few multiprocessors that small products get every size of tile. */
int cuDeviceGetAttribute(int *value, int attribute, int) {
    const std::map<int, int> known = {{16, 2}, {75, 8}, {76, 0}, {102, has_virtual_memory}};
    REQUIRE(known.count(attribute));
    *value = known.at(attribute);
    return 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    REQUIRE(device >= 0 && device < GPUS);
    *context = &primary_contexts[device];
    return 0;
}

int cuCtxPushCurrent_v2(Context *context) {
    REQUIRE(context >= primary_contexts && context < primary_contexts + GPUS);
    contexts.push_back(context);
    return 0;
}

int cuCtxPopCurrent_v2(Context **context) {
    REQUIRE(!contexts.empty());
    if (context) *context = contexts.back();
    contexts.pop_back();
    return 0;
}

int cuCtxSetCurrent(Context *context) {
    if (!contexts.empty()) contexts.pop_back();
    return context ? cuCtxPushCurrent_v2(context) : 0;
}

int cuCtxGetCurrent(Context **context) {
    *context = contexts.empty() ? nullptr : contexts.back();
    return 0;
}

int cuCtxGetDevice(int *device) {
    REQUIRE(!contexts.empty());
    *device = contexts.back() - primary_contexts;
    return 0;
}

int cuCtxSynchronize() {
    IN_CONTEXT;
    return emulated_catch_up();
}

/* A stream is never freed, since events point to it. */
int cuStreamCreate(Stream **stream, unsigned) {
    IN_CONTEXT;
    streams.push_back(*stream = new Stream);
    return 0;
}

int cuStreamSynchronize(Stream *stream) {
    ON_STREAM(stream);
    waits++;
    return wait_until(stream, stream->queued);
}

int cuEventCreate(Event **event, unsigned flags) {
    return create(event, Event{!(flags & 2)});
}

int cuEventRecord(Event *event, Stream *stream) {
    ON_STREAM(stream);
    event->stream = stream;
    event->position = stream->queued + 1;
    return enqueue(stream, [stream, timed = event->timed ? event : nullptr] {
        if (timed) timed->time = stream->time;
        return 0;
    });
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    ON_STREAM(stream);
    REQUIRE(event->stream);
    return enqueue(stream, [it = *event] { return run_until(it.stream, it.position); });
}

int cuEventQuery(Event *event) {
    IN_CONTEXT;
    return has_happened(event) ? 0 : fail("CUDA_ERROR_NOT_READY", NOT_READY);
}

int cuEventSynchronize(Event *event) {
    IN_CONTEXT;
    waits++;
    return event->stream ? wait_until(event->stream, event->position) : 0;
}

int cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
    IN_CONTEXT;
    for (Event *event : {start, end}) REQUIRE(event->timed && event->stream && has_happened(event));
    *milliseconds = (end->time - start->time) / 1e3;
    return 0;
}

int cuEventDestroy_v2(Event *event) {
    IN_CONTEXT;
    if (event->timed && event->stream) run_until(event->stream, event->position);
    return destroy(event);
}
}
