cmake_minimum_required(VERSION 3.18)
project(headlong LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "Headlong builds with GCC or Clang on Linux and macOS. On Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(HEADLONG_KERNEL_CHECK "Leave out the extension, for a build of the test programs" OFF)
set(HEADLONG_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

find_package(Threads REQUIRED)

# Results are bit-identical only if the compiler rounds exactly where the source says.
set(HEADLONG_FLAGS -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(HEADLONG_SANITIZE)
  list(APPEND HEADLONG_FLAGS
    -fsanitize=${HEADLONG_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${HEADLONG_SANITIZE})
endif()

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*.cpp)
add_library(engine STATIC ${SOURCES})
target_include_directories(engine PUBLIC csrc)
target_compile_options(engine PUBLIC ${HEADLONG_FLAGS})
target_link_libraries(engine PUBLIC Threads::Threads)

# Test programs, which are built only when they are named.
foreach(check kernel_check amx_check)
  if(EXISTS ${CMAKE_SOURCE_DIR}/tests/backends/native/${check}.cpp)
    add_executable(${check} EXCLUDE_FROM_ALL tests/backends/native/${check}.cpp)
    target_link_libraries(${check} PRIVATE engine)
  endif()
endforeach()

if(NOT HEADLONG_KERNEL_CHECK)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB BINDINGS CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${BINDINGS})
  target_link_libraries(_native PRIVATE engine)
  install(TARGETS _native LIBRARY DESTINATION headlong/core)
endif()

# One kernel source, compiled once for each instruction set.
function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT csrc/kernels/kernels.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE
    HEADLONG_${upper} HEADLONG_TARGET=${name} HEADLONG_TARGET_NAME="${name}")
  target_compile_options(${name} PRIVATE ${HEADLONG_FLAGS} ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernel_set(portable)
# A Mac can build for the other kind of Mac.
set(TARGET_PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(TARGET_PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()
if(TARGET_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_kernel_set(avx2 ${AVX2_FLAGS})
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_set(avx512 ${AVX512_FLAGS})
  add_kernel_set(avx512_vnni ${AVX512_FLAGS} -mavx512vnni)
  add_kernel_set(avx512_bf16 ${AVX512_FLAGS} -mavx512vnni -mavx512bf16)
  add_kernel_set(amx ${AVX512_FLAGS} -mavx512vnni -mavx512bf16)
  # Its vectors are wider than AVX2's, but no call with one leaves the set.
  add_kernel_set(amx_model ${AVX2_FLAGS} -Wno-psabi)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    # GCC copies such vectors in quarters, and every load of a half then stalls.
    target_compile_options(amx_model PRIVATE -mtune=sapphirerapids)
  endif()
else()
  # GCC would load all of a tile's inputs before the first product, and spill sums to make room.
  set(NEON_FLAGS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernel_set(neon -march=armv8.2-a+dotprod ${NEON_FLAGS})
  add_kernel_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm+bf16 ${NEON_FLAGS})
endif()
