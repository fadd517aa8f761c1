cmake_minimum_required(VERSION 3.25)
project(spirals LANGUAGES CXX)

find_package(abreast REQUIRED)
add_executable(spirals spirals.cpp)
target_link_libraries(spirals PRIVATE abreast::abreast)
