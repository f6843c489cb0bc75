# Nothing is built here: NVRTC compiles these sources for the GPU at hand, when they are first used.
if(PINARENA_PYTHON)
  install(DIRECTORY ./ ../kernels/shared/ DESTINATION graph/engines/cuda/src COMPONENT python
    FILES_MATCHING PATTERN *.cu PATTERN *.cuh PATTERN *.h)
endif()
