# The development build: compile_commands.json, sanitizers, the raw kernels' timer and the CUDA kernels for the host.
# What ships is built by setup.py. Load the result with KGSCORE_LIBRARY=<build folder>/libkgscore.so or libkgscore_cuda_host.so.
cmake_minimum_required(VERSION 3.20)
project(kgscore LANGUAGES CXX)

set(KGSCORE_SANITIZE "" CACHE STRING "address (with undefined), thread, or empty")
option(KGSCORE_EMULATE_AVX512 "Run AVX-512's vector width and tiles on AVX2 instructions" OFF)
option(KGSCORE_EMULATE_BFLOAT16 "Give the AVX2 kernels the bfloat16 engine, on an emulation of its instructions" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(KGSCORE_SANITIZE)
  string(REPLACE "address" "address,undefined" SANITIZERS ${KGSCORE_SANITIZE})
  # Unrolled and instrumented, the tiles would take many minutes to compile.
  add_compile_options(-O1 -g1 -fsanitize=${SANITIZERS} -fno-sanitize-recover=all -DKG_QUICK_BUILD)
  add_link_options(-fsanitize=${SANITIZERS})
else()
  add_compile_options(-O3)
endif()

file(GLOB_RECURSE CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(cpu_kernels OBJECT ${CPU_SOURCES})
if(KGSCORE_EMULATE_AVX512)
  target_compile_definitions(cpu_kernels PRIVATE KG_EMULATE_AVX512)
endif()

if(KGSCORE_EMULATE_BFLOAT16)
  target_compile_definitions(cpu_kernels PRIVATE KG_EMULATE_BFLOAT16)
endif()

add_library(torch_abi INTERFACE)
target_include_directories(torch_abi SYSTEM INTERFACE ${TORCH_DIR}/include)
target_compile_definitions(torch_abi INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_directories(torch_abi INTERFACE ${TORCH_DIR}/lib)
target_link_libraries(torch_abi INTERFACE torch_cpu)

add_library(kgscore MODULE csrc/bindings/cpu.cpp)
target_link_libraries(kgscore PRIVATE cpu_kernels torch_abi)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_cmake_dir())"
  OUTPUT_VARIABLE PYBIND11_HINT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(Python_Development.Module_FOUND AND PYBIND11_HINT)
  find_package(pybind11 CONFIG REQUIRED HINTS ${PYBIND11_HINT})
  find_package(OpenMP REQUIRED)
  pybind11_add_module(kgscore_kernels MODULE EXCLUDE_FROM_ALL NO_EXTRAS bench/kernels_module.cpp)
  target_link_libraries(kgscore_kernels PRIVATE cpu_kernels OpenMP::OpenMP_CXX)
endif()

# The same .cu files, as C++, on the headers and the scheduler in tests/cuda/emulator.
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)
set_source_files_properties(${CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
set_source_files_properties(tests/cuda/emulator/emulator.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-trapping-math;-fno-sanitize=all")
set_source_files_properties(csrc/bindings/cuda.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
add_library(kgscore_cuda_host MODULE EXCLUDE_FROM_ALL ${CUDA_SOURCES} csrc/bindings/cuda.cpp tests/cuda/emulator/emulator.cpp)
target_include_directories(kgscore_cuda_host PRIVATE tests/cuda/emulator)
target_compile_definitions(kgscore_cuda_host PRIVATE KG_CUDA_ON_HOST)
target_compile_options(kgscore_cuda_host PRIVATE -mfma -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(kgscore_cuda_host PRIVATE torch_abi)
