# opkiln export rms_norm rope swiglu --backend cpu --out exported
# cmake -S examples/cpp_engine -B build -DCMAKE_PREFIX_PATH=$PWD/exported
# cmake --build build && build/engine
cmake_minimum_required(VERSION 3.16)
project(engine CXX)

find_package(opkiln_cpu REQUIRED COMPONENTS rms_norm rope swiglu)

add_executable(engine engine.cpp)
target_compile_features(engine PRIVATE cxx_std_17)
target_link_libraries(engine PRIVATE opkiln_cpu::opkiln_cpu)
