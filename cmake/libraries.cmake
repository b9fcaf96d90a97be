# libwick.so and libwick.a, whose only global symbols are the functions of wick.h, and the files that find them.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/wick.h)
file(READ include/wick.h header)
string(REGEX MATCHALL "wk_[a-z0-9_]+\\(" roots "${header}")
list(TRANSFORM roots REPLACE "(.+)\\(" "-Wl,-u,\\1")

# An archive shows its hidden symbols too. Linked into one object first, they can be made local.
add_custom_command(
  OUTPUT wick.o
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib ${roots} $<TARGET_FILE:wick> -o wick.o
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden wick.o
  DEPENDS wick
  VERBATIM)
add_library(wick_static STATIC wick.o)
add_library(wick_shared SHARED wick.o)
add_dependencies(wick_shared wick_static) # or Make would build wick.o twice at once
foreach(library wick_static wick_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME wick LINKER_LANGUAGE C)
  target_link_libraries(${library} PRIVATE pthread m ${CMAKE_DL_LIBS})
  target_include_directories(${library} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
set_target_properties(wick_shared PROPERTIES EXPORT_NAME wick VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# Its worker threads outlive a dlclose.
target_link_options(wick_shared PRIVATE LINKER:-z,nodelete)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/wick)
install(TARGETS wick_shared wick_static EXPORT wick)
install(FILES include/wick.h TYPE INCLUDE)
install(EXPORT wick NAMESPACE wick:: FILE wick-config.cmake DESTINATION ${package})
write_basic_package_version_file(wick-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/wick-config-version.cmake DESTINATION ${package})

# The path is relative, since `cmake --install --prefix` may choose the place later.
file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/wick.pc.in wick.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/wick.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
