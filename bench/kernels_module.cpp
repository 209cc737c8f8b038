// The CPU kernels on NumPy arrays, with no torch and no Python inside the timing. bench/kernels.py is its user.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <cmath>

#include "../csrc/cpu/kernels.h"

namespace py = pybind11;

namespace kgscore::cpu {
namespace {

template <class T> using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

void on_openmp(int64_t count, const std::function<void(int64_t)>& task) {
#pragma omp parallel for num_threads(count) if (count > 1)
  for (int64_t index = 0; index < count; ++index) task(index);
}

Matrix matrix(const Array<float>& rows) {
  return {const_cast<float*>(rows.data()), Dtype::float32, rows.shape(0), rows.shape(1), rows.shape(1), 1};
}

// Each method runs one kernel for about `seconds`, and gives its best time and its result.
class Timer {
 public:
  Timer(int isa, int metric, Array<float> queries, Array<float> entities, Array<int64_t> targets, int threads,
        double seconds)
      : kernels_(kernels_for(Isa(isa))),
        queries_(queries),
        entities_(entities),
        targets_(targets),
        resources_{threads, 256'000'000, on_openmp},
        seconds_(seconds) {
    if (!kernels_) throw py::value_error("this processor or build lacks the instruction set");
    if (queries.ndim() != 2 || entities.ndim() != 2 || queries.shape(1) != entities.shape(1) ||
        targets.size() != queries.shape(0)) {
      throw py::value_error("queries, entities and targets must have the shapes [B, d], [N, d] and [B]");
    }
    if (MetricKind(metric) == MetricKind::modulus && entities.shape(1) % 2) throw py::value_error("d must be even");
    if (threads < 1) throw py::value_error("threads must be at least 1");
    slice_ = {queries.data(), queries.shape(0), matrix(entities), {}, MetricKind(metric), 0};
    if (!kernels_->ids_are_valid(target_sets(), targets.size(), resources_)) {
      throw py::index_error("targets must be rows of entities");
    }
  }

  py::tuple score() const {
    Array<float> scores({slice_.num_queries, slice_.entities.rows});
    return py::make_tuple(best_time(kernels_->score, Score{Activation::none, matrix(scores)}), scores);
  }

  py::tuple bce_loss() const { return loss(kernels_->bce_loss); }
  py::tuple cross_entropy() const { return loss(kernels_->cross_entropy); }

  py::tuple rank() const {
    Array<float> scores(slice_.num_queries);
    Array<int64_t> counts({int64_t{3}, slice_.num_queries});
    kernels_->target_scores(slice_, {target_sets(), scores.mutable_data()}, resources_);
    const Rank op{targets_.data(), scores.data(), {}, counts.mutable_data(), {Screening::automatic}};
    return py::make_tuple(best_time(kernels_->rank, op), counts[py::int_(0)]);
  }

  py::tuple topk() const {
    constexpr int64_t k = 10;
    Array<float> scores({slice_.num_queries, k});
    Array<int64_t> ids({slice_.num_queries, k});
    const TopK op{k, {}, scores.mutable_data(), ids.mutable_data(), {Screening::automatic}};
    return py::make_tuple(best_time(kernels_->topk, op), scores);
  }

 private:
  IdSets target_sets() const { return {nullptr, nullptr, targets_.data(), targets_.size(), entities_.shape(0)}; }

  template <class Kernel> py::tuple loss(Kernel kernel) const {
    Array<float> losses(slice_.num_queries), d_queries(queries_.request().shape), d_entities(entities_.request().shape);
    const Loss op{{target_sets(), 1, 0}, {}, nullptr, 1, false, {}, nullptr, {losses.mutable_data(), true}};
    return py::make_tuple(best_time(kernel, op, Gradients{d_queries.mutable_data(), matrix(d_entities)}), losses);
  }

  template <class Kernel, class... Op> double best_time(Kernel kernel, const Op&... op) const {
    double best = INFINITY, total = 0;
    for (int round = 0; round < 3 || total < seconds_; ++round) {
      const auto start = std::chrono::steady_clock::now();
      kernel(slice_, op..., resources_);
      const double taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      best = std::min(best, taken), total += taken;
    }
    return best;
  }

  const Kernels* kernels_;
  Array<float> queries_, entities_;
  Array<int64_t> targets_;
  Slice slice_;
  Resources resources_;
  double seconds_;
};

}  // namespace

PYBIND11_MODULE(kgscore_kernels, module) {
  module.attr("INSTRUCTION_SETS") = py::str(kIsaNames).attr("split")();
  module.attr("METRICS") = py::str(kMetricNames).attr("split")();
  module.def("supports", [](int isa) { return kernels_for(Isa(isa)) != nullptr; });
  py::class_<Timer>(module, "Timer")
      .def(py::init<int, int, Array<float>, Array<float>, Array<int64_t>, int, double>())
      .def("score", &Timer::score)
      .def("bce_loss", &Timer::bce_loss)
      .def("cross_entropy", &Timer::cross_entropy)
      .def("rank", &Timer::rank)
      .def("topk", &Timer::topk);
}

}  // namespace kgscore::cpu
