// The steps of a decoder layer that lie between its matrix products, with no Python.
// `engine FOLDER` also writes each tensor there, as raw float32.
#include <opkiln_cpu.h>

#include <cmath>
#include <cstdio>
#include <fstream>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int64_t tokens = 96, heads = 8, head_size = 64, hidden = heads * head_size, inner = 1376;

struct Tensor {
    std::vector<float> values;
    opkiln_tensor view;

    // From a description, such as a ..._results function gives.
    explicit Tensor(const opkiln_tensor &described)
        : values(opkiln_dense_bytes(&described) / sizeof(float)), view(described) {
        view.data = values.data();
    }
    explicit Tensor(const std::vector<int64_t> &sizes)
        : Tensor(opkiln_dense(nullptr, OPKILN_FLOAT32, int32_t(sizes.size()), sizes.data())) {}
    Tensor(const Tensor &) = delete;

    void randomize(std::mt19937 &generator) {
        for (float &value : values) value = float(int(generator() % 4001) - 2000) / 1000;
    }
};

void report(const std::string &folder, const char *name, const Tensor &tensor) {
    double squares = 0;
    for (float value : tensor.values) squares += double(value) * value;
    std::printf("%-8s %7zu values, root mean square %.6f\n", name, tensor.values.size(),
                std::sqrt(squares / double(tensor.values.size())));
    if (folder.empty()) return;
    std::ofstream file(folder + "/" + name, std::ios::binary);
    file.write(static_cast<const char *>(tensor.view.data), opkiln_dense_bytes(&tensor.view));
    if (!file.flush()) throw std::runtime_error("cannot write to " + folder);
}

void run(const std::string &folder) {
    opkiln_context context = opkiln_default_context();
    context.threads = 2;
    const auto check = [&](opkiln_status status) {
        if (status != OPKILN_OK) throw std::runtime_error(context.error);
    };
    std::printf("tier: %s\n", opkiln_cpu_target());

    std::mt19937 generator;
    Tensor x({tokens, hidden}), weight({hidden}), gate_up({tokens, 2 * inner});
    for (Tensor *each : {&x, &weight, &gate_up}) each->randomize(generator);
    Tensor cos({tokens, 1, head_size}), sin({tokens, 1, head_size}); // broadcast over the heads
    for (int64_t n = 0; n < tokens * head_size; n++) {
        const double angle = double(n / head_size) * std::pow(10000.0, -2.0 * double(n % (head_size / 2)) / head_size);
        cos.values[n] = float(std::cos(angle));
        sin.values[n] = float(std::sin(angle));
    }

    // The library can say what a result looks like.
    opkiln_tensor described;
    check(opkiln_cpu_rms_norm_results(&context, &x.view, &weight.view, 1e-6, &described));
    Tensor normed(described);
    check(opkiln_cpu_rms_norm(&context, &x.view, &weight.view, 1e-6, &normed.view));

    // A result can have any strides: the keys go straight into a cache that is laid out by head.
    const int64_t by_token[] = {tokens, heads, head_size};
    const opkiln_tensor keys = opkiln_dense(normed.view.data, OPKILN_FLOAT32, 3, by_token);
    Tensor cache({heads, tokens, head_size});
    opkiln_tensor slots = keys;
    slots.data = cache.view.data;
    slots.strides[0] = head_size;
    slots.strides[1] = tokens * head_size;
    check(opkiln_cpu_rope(&context, &keys, &cos.view, &sin.view, /* interleaved */ false, &slots));

    // So can an argument: these are the halves of one projection.
    opkiln_tensor gate = gate_up.view;
    gate.sizes[1] = inner;
    opkiln_tensor up = gate;
    up.data = gate_up.values.data() + inner;
    Tensor gated({tokens, inner});
    check(opkiln_cpu_swiglu(&context, &gate, &up, &gated.view));

    const std::pair<const char *, const Tensor *> all[] = {
        {"x", &x},     {"weight", &weight}, {"gate_up", &gate_up}, {"cos", &cos},
        {"sin", &sin}, {"normed", &normed}, {"cache", &cache},     {"gated", &gated}};
    for (const auto &[name, tensor] : all) report(folder, name, *tensor);

    // A mistake gives a status and a message, and writes nothing.
    const opkiln_status status = opkiln_cpu_swiglu(&context, &gate, &x.view, &gated.view);
    std::printf("a wrong call gives status %d: %s\n", int(status), context.error);
}

} // namespace

int main(int count, char **arguments) {
    try {
        run(count > 1 ? arguments[1] : "");
    } catch (const std::exception &error) {
        std::fprintf(stderr, "engine: %s\n", error.what());
        return 1;
    }
}
