/* The emulated driver's modules, launches and graphs. */

namespace {

struct Module {
    void *library;
    std::vector<int> form;
};

/* The layout of CUDA_KERNEL_NODE_PARAMS. */
struct KernelParams {
    const EmulatedKernel *kernel;
    unsigned blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_bytes;
    void **pointers, **extra;
    void *library_kernel, *context;
};

/* A launch, or in a graph also the record of an event. */
struct Node {
    const EmulatedKernel *kernel = nullptr;
    unsigned blocks = 0, threads = 0;
    std::string arguments;
    Event *event = nullptr;
    size_t depth = 0; /* the longest chain of nodes that it depends on */
};
using Graph = std::deque<Node>;

int read_launch(const KernelParams &it, Node *node) {
    REQUIRE(it.blocks > 0 && it.blocks < 1u << 31);
    REQUIRE(it.threads > 0 && it.threads <= 256 && it.threads % 32 == 0);
    REQUIRE(it.grid_y * it.grid_z * it.block_y * it.block_z == 1 && it.dynamic_bytes == 0);
    REQUIRE(!it.pointers && it.extra[0] == (void *)1 && it.extra[2] == (void *)2 && !it.extra[4]);
    const size_t bytes = *(size_t *)it.extra[3];
    REQUIRE(bytes == it.kernel->argument_bytes && bytes <= 4096);
    *node = {it.kernel, it.blocks, it.threads, {(const char *)it.extra[1], bytes}};
    return 0;
}

int run(const Node &it, Stream *stream) {
    if (it.event) {
        it.event->time = stream->time;
        return 0;
    }
    stream->time += MICROSECONDS_PER_KERNEL;
    const char *fault = run_grid(*it.kernel, it.arguments.data(), it.blocks, it.threads, backwards);
    return fault ? fail(fault) : 0;
}

int add_node(Node **added, Graph *graph, Node *const *dependencies, size_t count, Node node) {
    for (size_t i = 0; i < count; i++) {
        REQUIRE(dependencies[i]);
        node.depth = std::max(node.depth, dependencies[i]->depth + 1);
    }
    *added = &graph->emplace_front(std::move(node));
    return 0;
}

} // namespace

extern "C" {

/* The image is the path of a shared library. A second line may have the numbers of a form. */
int cuModuleLoadData(Module **module, const char *image) {
    IN_CONTEXT;
    const char *rest = strchrnul(image, '\n');
    void *library = dlopen(std::string(image, rest).c_str(), RTLD_NOW);
    if (!library) return fail(dlerror());
    *module = new Module{library, {}};
    for (char *end; *rest; rest = end) (*module)->form.push_back(strtol(rest, &end, 10));
    return 0;
}

int cuModuleGetFunction(EmulatedKernel **function, Module *module, const char *name) {
    auto *it = (EmulatedKernel *)dlsym(module->library, (std::string("emulated_") + name).c_str());
    if (!it) return fail(dlerror());
    *function = new EmulatedKernel{it->run, it->argument_bytes, module->form.data()};
    return 0;
}

int cuLaunchKernel(const EmulatedKernel *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                   Stream *stream, void **pointers, void **extra) {
    ON_STREAM(stream);
    const KernelParams params = {kernel,  blocks,  grid_y,        grid_z,   threads,
                                 block_y, block_z, dynamic_bytes, pointers, extra};
    Node node;
    if (int status = read_launch(params, &node)) return status;
    kernel_launches++;
    return enqueue(stream, [node = std::move(node), stream] { return run(node, stream); });
}

int cuGraphCreate(Graph **graph, unsigned) {
    return create(graph, Graph());
}

int cuGraphAddKernelNode_v2(Node **added, Graph *graph, Node *const *dependencies, size_t count,
                            const KernelParams *params) {
    IN_CONTEXT;
    Node node;
    if (int status = read_launch(*params, &node)) return status;
    return add_node(added, graph, dependencies, count, std::move(node));
}

int cuGraphAddEventRecordNode(Node **added, Graph *graph, Node *const *dependencies, size_t count,
                              Event *event) {
    IN_CONTEXT;
    return add_node(added, graph, dependencies, count, {.event = event});
}

/* Nodes of one depth run from the last that was added, so that a missing dependency shows. */
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    Graph ordered = *graph;
    std::stable_sort(ordered.begin(), ordered.end(),
                     [](const Node &a, const Node &b) { return a.depth < b.depth; });
    return create(executable, std::move(ordered));
}

int cuGraphDestroy(Graph *graph) {
    return destroy(graph);
}

/* A launch that is under way still finishes. */
int cuGraphExecDestroy(Graph *executable) {
    emulated_catch_up();
    return destroy(executable);
}

int cuGraphUpload(Graph *, Stream *stream) {
    ON_STREAM(stream);
    return 0;
}

int cuGraphLaunch(Graph *executable, Stream *stream) {
    ON_STREAM(stream);
    graph_launches++;
    for (const Node &node : *executable)
        if (node.event) *node.event = {node.event->timed, stream, stream->queued + 1};
    return enqueue(stream, [=] {
        for (const Node &node : *executable)
            if (int status = run(node, stream)) return status;
        return 0;
    });
}
}
