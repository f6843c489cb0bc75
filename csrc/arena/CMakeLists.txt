# The arena core. To embed it: add_subdirectory(this folder), then link pinarena::arena.
enable_language(C) # the project that embeds it may be all C++
find_package(Threads REQUIRED)

function(add_core name type)
  add_library(${name} ${type} arena.c blocks.c decay.c fill.c inspect.c lock.c malloc.c os.c peak.c
                              place.c purge.c reset.c slab.c watch.c)
  target_include_directories(${name} PUBLIC include)
  target_compile_definitions(${name} PRIVATE _DEFAULT_SOURCE)
  target_compile_features(${name} PRIVATE c_std_11)
  target_link_libraries(${name} PUBLIC Threads::Threads)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
endfunction()

add_core(pinarena_arena STATIC)
add_library(pinarena::arena ALIAS pinarena_arena)

if(PINARENA_PYTHON)
  set(bindings ${CMAKE_CURRENT_SOURCE_DIR}/../bindings)
  set(header ${CMAKE_CURRENT_SOURCE_DIR}/include/pinarena.h)

  # Both extension modules load this one copy of the core, and so share its list of arenas. Its own
  # calls stay inside it, even in a program that links the static library too.
  add_core(pinarena_core SHARED)
  target_compile_definitions(pinarena_core PRIVATE PINARENA_SHARED)
  target_compile_options(pinarena_core PRIVATE -fno-semantic-interposition INTERFACE -fno-plt)
  target_link_options(pinarena_core PRIVATE LINKER:-Bsymbolic-functions)

  add_custom_command(
    OUTPUT arena_ffi.c
    COMMAND Python::Interpreter ${bindings}/arena_ffi.py ${header} arena_ffi.c
    DEPENDS ${bindings}/arena_ffi.py ${header})
  python_add_library(arena_ffi MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/arena_ffi.c)
  target_link_libraries(arena_ffi PRIVATE pinarena_core)
  set_target_properties(arena_ffi PROPERTIES OUTPUT_NAME _ffi INSTALL_RPATH $ORIGIN/lib)

  python_add_library(arena_shim MODULE WITH_SOABI
    ${bindings}/arena_block.c ${bindings}/arena_cuda.c ${bindings}/arena_heap.c
    ${bindings}/arena_hooks.c ${bindings}/arena_label.c ${bindings}/arena_no_reset.c
    ${bindings}/arena_pins.c ${bindings}/arena_route.c ${bindings}/arena_saved.c
    ${bindings}/arena_shim.c ${bindings}/arena_slab.c ${bindings}/arena_stack.c
    ${bindings}/arena_fill_log.c ${bindings}/arena_trace.c ${bindings}/arena_view.c)
  target_link_libraries(arena_shim PRIVATE pinarena_core Python::NumPy)
  set_target_properties(arena_shim PROPERTIES OUTPUT_NAME _shim INSTALL_RPATH $ORIGIN/lib)

  install(TARGETS arena_ffi arena_shim DESTINATION arena COMPONENT python)
  install(TARGETS pinarena_core DESTINATION arena/lib COMPONENT python)
  install(FILES $<TARGET_FILE:pinarena_arena> RENAME libpinarena.a
    DESTINATION arena/lib COMPONENT python)
  install(FILES ${header} DESTINATION arena/include COMPONENT python)
endif()

if(PINARENA_TESTS)
  foreach(test arena_cases arena_decay arena_random arena_threads)
    add_executable(${test} ../tests/${test}.c)
    target_link_libraries(${test} PRIVATE pinarena_arena)
    add_test(NAME ${test} COMMAND ${test})
  endforeach()
  foreach(test arena_decay arena_random)
    target_link_options(${test} PRIVATE LINKER:--wrap=pa_os_seconds)
  endforeach()
endif()
