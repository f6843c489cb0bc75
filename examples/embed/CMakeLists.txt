cmake_minimum_required(VERSION 3.20)
project(embed LANGUAGES C CXX)

add_subdirectory(../../csrc/arena pinarena)

add_executable(steps steps.c)
target_link_libraries(steps PRIVATE pinarena::arena)

add_executable(containers containers.cpp)
target_compile_features(containers PRIVATE cxx_std_17)
target_link_libraries(containers PRIVATE pinarena::arena)
