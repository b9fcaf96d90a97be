# The stand-in for NVIDIA's driver and runtime, which tests/cuda runs on: mock_cuda/libcuda.so.1.
file(GLOB mock_sources CONFIGURE_DEPENDS tests/cuda/mock/*.c)
add_library(mock_cuda SHARED ${mock_sources})
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock_cuda)
target_compile_definitions(mock_cuda PRIVATE _GNU_SOURCE)
target_link_libraries(mock_cuda PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(mock_cuda PRIVATE LINKER:-Bsymbolic)
set_source_files_properties(tests/cuda/mock/arithmetic.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
if(avx2 IN_LIST isas)
  target_compile_options(mock_cuda PRIVATE ${avx2_flags})
endif()

# It runs on that or on a real driver, whichever the loader finds.
add_executable(cuda_random_graphs tests/cuda/random_graphs.c)
target_link_libraries(cuda_random_graphs PRIVATE wick)
target_include_directories(cuda_random_graphs PRIVATE tests/c/support)
