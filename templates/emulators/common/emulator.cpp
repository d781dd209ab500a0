#include "emulator.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace okl_emulator {
namespace {

struct Violation {};

struct Range {
    uintptr_t start, end;
    int32_t flags;
    int64_t unwritten;             // how many bytes
    std::vector<uint64_t> written; // a bit for each byte, from the first partial write until the last
};

std::recursive_mutex device_lock; // held for a whole launch; guards the ranges
std::multimap<uintptr_t, Range> ranges;

/* The ranges by their start, each with the furthest end so far, which tells a backward search when to stop. */
struct Entry {
    uintptr_t start, reach;
    Range *range;
};
std::vector<Entry> entries;
bool entries_stale = false;

std::mutex record_lock; // guards the violation and the settings
std::string first_violation;
std::map<std::string, int64_t, std::less<>> settings;

void record(const char *rule, const char *message) {
    std::lock_guard<std::mutex> hold(record_lock);
    if (first_violation.empty()) first_violation = std::string(rule) + ": " + message;
}

template <class Visit> void each_overlapping(uintptr_t start, uintptr_t end, Visit visit) {
    if (entries_stale) {
        entries.clear();
        uintptr_t reach = 0;
        for (auto &[first, range] : ranges) entries.push_back({first, reach = std::max(reach, range.end), &range});
        entries_stale = false;
    }
    auto at = std::partition_point(entries.begin(), entries.end(), [&](const Entry &e) { return e.start < end; });
    while (at != entries.begin() && (--at)->reach > start)
        if (at->range->end > start) visit(*at->range);
}

/* The bits of a word that lie in [from, to). */
uint64_t bits_within(size_t word, size_t from, size_t to) {
    uint64_t bits = ~uint64_t(0);
    if (word == from / 64) bits &= ~uint64_t(0) << from % 64;
    if (word == to / 64) bits &= (uint64_t(1) << to % 64) - 1;
    return bits;
}

/* An offset into the range, or -1. */
int64_t first_unwritten(const Range &range, size_t from, size_t to) {
    if (range.unwritten == 0) return -1;
    if (range.written.empty()) return int64_t(from);
    for (size_t word = from / 64; word * 64 < to; word++)
        if (uint64_t missing = bits_within(word, from, to) & ~range.written[word])
            return int64_t(word * 64 + __builtin_ctzll(missing));
    return -1;
}

void mark_written(Range &range, size_t from, size_t to) {
    if (range.unwritten == 0) return;
    if (range.written.empty()) range.written.resize((range.end - range.start + 63) / 64);
    for (size_t word = from / 64; word * 64 < to; word++) {
        uint64_t fresh = bits_within(word, from, to) & ~range.written[word];
        range.written[word] |= fresh;
        range.unwritten -= fresh == ~uint64_t(0) ? 64 : __builtin_popcountll(fresh);
    }
    if (range.unwritten == 0) range.written = std::vector<uint64_t>();
}

[[noreturn]] void out_of_bounds(uintptr_t start, int64_t bytes, const char *who, const char *verb) {
    const Range *nearest = nullptr;
    uintptr_t least = 4096; // anything further is unrelated
    for (auto &[first, range] : ranges) {
        uintptr_t distance = start < first ? first - start : start >= range.end ? start - range.end + 1 : 0;
        if (distance < least) least = distance, nearest = &range;
    }
    if (!nearest)
        violate("global-bounds", "%s %s %lld B at %p, which is not device memory", who, verb, (long long)bytes,
                (void *)start);
    violate("global-bounds", "%s %s %lld B at offset %lld of a buffer of %lld B", who, verb, (long long)bytes,
            (long long)(start - nearest->start), (long long)(nearest->end - nearest->start));
}

template <class To, class From> To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace

void violate(const char *rule, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    record(rule, message);
    throw Violation{};
}

void check_read(const void *address, int64_t bytes, const char *who) {
    if (bytes == 0) return;
    uintptr_t start = uintptr_t(address), end = start + bytes;
    if (bytes < 0 || end < start) out_of_bounds(start, bytes, who, "reads");
    bool inside = false, good = false;
    int64_t unwritten = -1;
    each_overlapping(start, end, [&](Range &range) {
        if (good || start < range.start || end > range.end) return;
        inside = true;
        if (!(range.flags & OKL_EMULATOR_READABLE)) return;
        unwritten = first_unwritten(range, start - range.start, end - range.start);
        good = unwritten < 0;
    });
    if (good) return;
    if (!inside) out_of_bounds(start, bytes, who, "reads");
    if (unwritten < 0)
        violate("write-only", "%s reads %lld B of a buffer that is only for writing", who, (long long)bytes);
    violate("unwritten", "%s reads byte %lld of a buffer in global memory, which nothing has written", who,
            (long long)unwritten);
}

void check_write(const void *address, int64_t bytes, const char *who) {
    if (bytes == 0) return;
    uintptr_t start = uintptr_t(address), end = start + bytes;
    if (bytes < 0 || end < start) out_of_bounds(start, bytes, who, "writes");
    bool inside = false, good = false, tracked = false;
    each_overlapping(start, end, [&](Range &range) {
        tracked |= range.unwritten != 0;
        if (start < range.start || end > range.end) return;
        inside = true;
        good |= (range.flags & OKL_EMULATOR_WRITABLE) != 0;
    });
    if (!inside) out_of_bounds(start, bytes, who, "writes");
    if (!good) violate("read-only", "%s writes %lld B of a buffer that is only for reading", who, (long long)bytes);
    if (!tracked) return;
    each_overlapping(start, end, [&](Range &range) {
        mark_written(range, std::max(start, range.start) - range.start, std::min(end, range.end) - range.start);
    });
}

bool may_change(const void *address, int64_t bytes) {
    bool writable = false;
    each_overlapping(uintptr_t(address), uintptr_t(address) + bytes,
                     [&](Range &range) { writable |= (range.flags & OKL_EMULATOR_WRITABLE) != 0; });
    return writable;
}

void guarded(void (*body)(void *), void *argument) {
    std::lock_guard<std::recursive_mutex> hold(device_lock);
    okl_emulator_set("launches", okl_emulator_get("launches", 0) + 1);
    try {
        body(argument);
    } catch (const Violation &) {
    } catch (const std::exception &error) {
        record("emulator", error.what());
    }
}

const char *pending_violation() {
    thread_local std::string copy;
    std::lock_guard<std::mutex> hold(record_lock);
    copy = first_violation;
    return copy.c_str();
}

float from_half(uint16_t bits) {
    uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest >= 0x7c00) return bits_as<float>(sign | 0x7f800000 | rest << 13);
    if (rest >= 0x0400) return bits_as<float>(sign | ((rest << 13) + 0x38000000));
    return bits_as<float>(sign | bits_as<uint32_t>(float(rest) * 0x1p-24f));
}

uint16_t to_half(float value) {
    uint32_t bits = bits_as<uint32_t>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return uint16_t(sign | 0x7e00);
    if (rest >= 0x477ff000) return uint16_t(sign | 0x7c00);
    // Floats near 0.5 are spaced like half's subnormals, so the addition does the rounding.
    if (rest < 0x38800000) return uint16_t(sign | (bits_as<uint32_t>(bits_as<float>(rest) + 0.5f) - 0x3f000000));
    return uint16_t(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}

float from_bfloat16(uint16_t bits) { return bits_as<float>(uint32_t(bits) << 16); }

uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_as<uint32_t>(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return uint16_t(bits >> 16 | 0x40);
    return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

} // namespace okl_emulator

using namespace okl_emulator;

void okl_emulator_allow(const void *address, int64_t bytes, int32_t flags) {
    if (bytes <= 0) return;
    std::lock_guard<std::recursive_mutex> hold(device_lock);
    uintptr_t start = uintptr_t(address);
    ranges.emplace(start, Range{start, start + bytes, flags, flags & OKL_EMULATOR_UNWRITTEN ? bytes : 0, {}});
    entries_stale = true;
}

void okl_emulator_forget(const void *address) {
    std::lock_guard<std::recursive_mutex> hold(device_lock);
    if (address)
        ranges.erase(uintptr_t(address));
    else
        ranges.clear();
    entries_stale = true;
}

int32_t okl_emulator_take_violation(char *text, int64_t size) {
    std::lock_guard<std::mutex> hold(record_lock);
    if (first_violation.empty()) return 0;
    if (text && size > 0) std::snprintf(text, size_t(size), "%s", first_violation.c_str());
    first_violation.clear();
    return 1;
}

int32_t okl_emulator_has_violation(void) {
    std::lock_guard<std::mutex> hold(record_lock);
    return !first_violation.empty();
}

void okl_emulator_set(const char *name, int64_t value) {
    std::lock_guard<std::mutex> hold(record_lock);
    settings[name] = value;
}

int64_t okl_emulator_get(const char *name, int64_t otherwise) {
    std::lock_guard<std::mutex> hold(record_lock);
    auto found = settings.find(name);
    return found == settings.end() ? otherwise : found->second;
}
