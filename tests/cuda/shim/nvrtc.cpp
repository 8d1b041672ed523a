// Stands in for NVRTC. Its "machine code" is a shared library that g++ makes of the unchanged kernels, after its length.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include "threads.h"

namespace {

constexpr int SUCCESS = 0, COMPILATION_FAILED = 6;
// Like NVRTC before 12.8, it has no Blackwell architecture.
constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90};

struct Program {
    std::string folder, code, log;
};

std::string read(const std::string& path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

}  // namespace

// A copy of this library named libnvrtc.so.13 is of that version, so that a test can install two.
EXPORT int nvrtcVersion(int* major, int* minor) {
    Dl_info library;
    dladdr((void*)read, &library);
    *major = std::string_view(library.dli_fname).ends_with(".so.13") ? 13 : 12;
    *minor = 99;
    return SUCCESS;
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), SUCCESS; }
EXPORT int nvrtcGetSupportedArchs(int* architectures) { return std::ranges::copy(ARCHITECTURES, architectures), SUCCESS; }
EXPORT const char* nvrtcGetErrorString(int) { return "the shim's compiler failed"; }

EXPORT int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers,
                              const char** names) {
    std::string folder = std::filesystem::temp_directory_path() / "shim-XXXXXX";
    *program = new Program{mkdtemp(folder.data()), "", ""};
    for (int i = 0; i < count; i++)
        if (strcmp(names[i], "ptx.cuh") != 0) std::ofstream(folder + "/" + names[i]) << headers[i];
    std::ofstream main(folder + "/main.cpp");
    main << source;
    std::regex kernel(R"(KERNEL\((\w+)\) (\w+)\()");
    for (std::cregex_iterator found(source, source + strlen(source), kernel), end; found != end; ++found)
        main << "DESCRIBE(" << (*found)[2] << ", " << (*found)[1] << ")\n";
    return SUCCESS;
}

EXPORT int nvrtcCompileProgram(Program* program, int count, const char** options) {
    // A vector that is not aligned stops a GPU, and so it stops the shim. Unset variables hold rubbish.
    std::string command = "cd '" + program->folder + "' && g++ -std=c++20 -O1 -mfma -mf16c -shared -fPIC -fvisibility=hidden"
                          " -fno-gnu-unique -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error"
                          " -ftrivial-auto-var-init=pattern -I'" SHIM_SOURCES "' -include builtins.h main.cpp -o main.so"
                          " '" SHIM_LIBRARY "' 2>log";
    for (int i = 0; i < count; i++) {
        if (strncmp(options[i], "-D", 2) == 0) command += std::string(" ") + options[i];
        if (int version; sscanf(options[i], "--gpu-architecture=sm_%d", &version) == 1)
            command += " -D__CUDA_ARCH__=" + std::to_string(10 * version);
    }
    int status = system(command.c_str());
    std::string library = read(program->folder + "/main.so");
    size_t length = library.size();
    program->code = std::string((char*)&length, sizeof length) + library, program->log = read(program->folder + "/log");
    return status == 0 ? SUCCESS : COMPILATION_FAILED;
}

EXPORT int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, SUCCESS; }
EXPORT int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), SUCCESS; }
EXPORT int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->code.size(), SUCCESS; }
EXPORT int nvrtcGetCUBIN(Program* program, char* code) { return program->code.copy(code, std::string::npos), SUCCESS; }

EXPORT int nvrtcDestroyProgram(Program** program) {
    std::filesystem::remove_all((*program)->folder);
    return delete *program, SUCCESS;
}
