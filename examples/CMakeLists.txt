# Builds the C examples against an installed Wick: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(wick_examples C)

find_package(wick 0.1 REQUIRED)

add_executable(classify_photo classify_photo.c)
target_link_libraries(classify_photo PRIVATE wick::wick m)

add_executable(c_api c_api.c)
target_link_libraries(c_api PRIVATE wick::wick_static m)

add_executable(continue_tokens continue_tokens.c)
target_link_libraries(continue_tokens PRIVATE wick::wick)
