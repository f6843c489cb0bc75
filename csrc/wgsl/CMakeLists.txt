# The WGSL library of the wgpu engine, translated from the headers that C and CUDA compile.
if(NOT PINARENA_PYTHON)
  return()
endif()

set(shared ${PROJECT_SOURCE_DIR}/kernels/shared)
file(GLOB headers CONFIGURE_DEPENDS ${shared}/*.h)
file(GLOB generator CONFIGURE_DEPENDS *.py *.wgsl)
separate_arguments(compiler_words UNIX_COMMAND "${CMAKE_C_COMPILER_ARG1}") # as in CC="ccache gcc"

foreach(bits 32 64)
  add_custom_command(OUTPUT library${bits}.i
    COMMAND ${CMAKE_C_COMPILER} ${compiler_words} -E -DPK_REAL_BITS=${bits} -I${shared}
            ${CMAKE_CURRENT_SOURCE_DIR}/library.c -o library${bits}.i
    DEPENDS library.c ${headers} VERBATIM)
endforeach()
add_custom_command(OUTPUT library.wgsl
  COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/generate.py
          library32.i library64.i library.wgsl
  DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/library32.i ${CMAKE_CURRENT_BINARY_DIR}/library64.i
          ${generator} VERBATIM)
add_custom_target(wgsl_library ALL DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/library.wgsl)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/library.wgsl DESTINATION graph/engines COMPONENT python)
