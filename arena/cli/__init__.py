"""`python -m arena`: runs an unchanged program, with its threads and workers, on arenas.

The program sees `sys.argv` and `sys.path[0]` as it would under `python`, and keeps its exit status.
A spawned worker starts with an empty arena, and what a fork server preloads is not seen. If
PyTorch's allocator cannot be compiled, the program runs on without it, unless there is a capacity.

`--report out.html` records the main process and the first eight workers that allocate, and in each
the first eight arenas that the program makes itself. The main process's arena with the highest peak
goes to out.html, and the others to out-2.html and so on. The pages are written at exit, after an
error, and on SIGTERM, unless the program has its own handler for that. A worker that gets SIGKILL,
or outlives the main process, has no page.
"""
