add_library(pinarena_kernels STATIC
  check.c dispatch.c footprint.c pool.c pool_buffer.c pool_float_mode.c pool_threads.c
  signatures.c tuner.c)
target_include_directories(pinarena_kernels PUBLIC .)
target_link_libraries(pinarena_kernels PUBLIC Threads::Threads m)

set(isas generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND PINARENA_AVX2)
  list(APPEND isas avx2)
  target_compile_definitions(pinarena_kernels PRIVATE PK_AVX2)
  if(PINARENA_AVX512)
    list(APPEND isas avx512)
    target_compile_definitions(pinarena_kernels PRIVATE PK_AVX512)
  endif()
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512vl -mavx512bw -mprefer-vector-width=512)
endif()
if(PINARENA_VECTOR_BYTES)
  # Vectors wider than the registers have another calling convention, but never leave this library.
  set(generic_flags -DVEC_BYTES=${PINARENA_VECTOR_BYTES} -Wno-psabi)
endif()

# No contraction and no fast-math: every rounding is one that the source spells out. The other
# flags only let the compiler vectorise sqrt, selects and marked loops; they change no value.
set(numerics -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpu/*.c)
foreach(isa IN LISTS isas)
  foreach(bits 32 64)
    set(build kernels_${isa}_${bits})
    add_library(${build} OBJECT ${sources})
    target_include_directories(${build} PRIVATE .)
    target_compile_definitions(${build} PRIVATE PK_ISA=${isa} PK_REAL_BITS=${bits})
    target_compile_options(${build} PRIVATE ${numerics} ${${isa}_flags})
    # Parsing this header takes longer than compiling most kernels. A compiler cache does better
    # still, but cannot work with a precompiled header.
    if("${CMAKE_C_FLAGS} ${${isa}_flags}" MATCHES mfma AND NOT CMAKE_C_COMPILER_LAUNCHER)
      target_precompile_headers(${build} PRIVATE <immintrin.h>)
    endif()
    target_sources(pinarena_kernels PRIVATE $<TARGET_OBJECTS:${build}>)
  endforeach()
endforeach()

if(PINARENA_PYTHON)
  file(GLOB binding CONFIGURE_DEPENDS ../bindings/kernels/*.c)
  Python_add_library(_kernels MODULE WITH_SOABI ${binding})
  target_link_libraries(_kernels PRIVATE pinarena_kernels Python::NumPy)
  install(TARGETS _kernels DESTINATION graph/engines COMPONENT python)
endif()

if(PINARENA_TESTS)
  file(GLOB tests CONFIGURE_DEPENDS ../tests/kernels_*.c)
  foreach(source IN LISTS tests)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_compile_options(${name} PRIVATE ${numerics})
    target_link_libraries(${name} PRIVATE pinarena_kernels)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()

  add_executable(launch_server ../tests/launch_server.c)
  target_link_libraries(launch_server PRIVATE pinarena_kernels)

  file(GLOB loops CONFIGURE_DEPENDS ../tests/loops/*.c)
  add_executable(kernels_against_loops ${loops})
  target_link_libraries(kernels_against_loops PRIVATE pinarena_kernels)
  target_link_options(kernels_against_loops PRIVATE LINKER:--wrap=pk_parallel)
  add_test(NAME kernels_against_loops COMMAND kernels_against_loops)
endif()
