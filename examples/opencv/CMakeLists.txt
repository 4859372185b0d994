cmake_minimum_required(VERSION 3.16)
project(detect CXX)

find_package(OpenCV REQUIRED COMPONENTS dnn imgcodecs imgproc)
add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_link_libraries(detect PRIVATE ${OpenCV_LIBS})
