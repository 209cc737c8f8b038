// `topk` with screening. The sweep gives each entity an interval that contains its score. If k lower ends reach a
// threshold, so does the k-th best score, and only an entity whose upper end reaches the threshold can be in the
// result. Those candidates are collected, and the best of them are rescored exactly at the end.
#pragma once

#include "../topk.h"
#include "code_engine.h"
#include "costs.h"

namespace kgscore::KG_TARGET {

// A number that at least `wanted` of the values reach, and as few more as a short bisection can manage, or else -inf.
// NaN reaches nothing. It overwrites one vector past the end.
inline float cutoff(float* values, int64_t count, int64_t wanted) {
  constexpr int kMaxSteps = 16;
  store(values + count, broadcast(NAN));
  Vec least = broadcast(kInfinity), most = -least;
  for (int64_t i = 0; i < count; i += kLanes)
    least = smaller(load(values + i), least), most = larger(load(values + i), most);
  float low = across_lanes(least, smaller)[0], high = across_lanes(most, larger)[0], result = -kInfinity;
  for (int step = 0; step < kMaxSteps && count > wanted; ++step) {
    const float middle = low / 2 + high / 2;
    int64_t reached = 0;
    for (int64_t i = 0; i < count; i += kLanes) reached += __builtin_popcount(lane_bits(load(values + i) >= middle));
    (reached < wanted ? high : low) = middle;
    result = reached < wanted ? result : middle;
    if (wanted <= reached && reached <= wanted + wanted / 16) break;
  }
  return result;
}

// One query's candidates, with their intervals. The list is not sorted: it grows by a vector at a time, and is pruned
// after a block if it has grown by half, so that no branch depends on a single score.
class Candidates {
 public:
  static int64_t floats_for(int64_t capacity) { return 3 * round_up(capacity + kMaxBlockEntities + kLanes, kLanes); }

  Candidates() = default;
  Candidates(float* storage, int64_t capacity, int64_t query, int64_t k)
      : lows_(storage),
        highs_(lows_ + floats_for(capacity) / 3),
        entities_(highs_ + floats_for(capacity) / 3),
        capacity_(capacity),
        query_(query),
        k_(k),
        prune_at_(2 * k + kLeastGrowth) {}

  // True once too many scores tie or too many pairs have been rescored. The query then takes the exact path.
  bool given_up() const { return given_up_; }

  // Adds the entities of a block that reach the threshold, and are neither excluded nor masked.
  template <class Row, class Lanes>
  KG_INLINE void add_block(const Row& scores, const Lanes& excluded, Rescorer& rescorer) {
    scores.for_each_reaching(threshold_, [&](int64_t i, Interval<Vec> score, uint32_t lanes) KG_LAMBDA {
      const uint32_t unmasked = lanes_not_below(load(scores.bias + i), broadcast(-FLT_MAX));
      append(score, scores.entities(i), lanes & unmasked & ~excluded[i / kLanes]);
    });
    seen_ += scores.count;
    if (size_ >= prune_at_) make_room(rescorer);
  }

  // Adds the candidates that another task found for the same query.
  void absorb(const Candidates& other, Rescorer& rescorer) {
    given_up_ |= other.given_up_, threshold_ = std::max(threshold_, other.threshold_);
    seen_ += other.seen_, rescored_ += other.rescored_;
    for_each_piece({0, other.size_}, kMaxBlockEntities, [&](Range part) {
      append_reaching(other, part);
      if (size_ >= prune_at_) make_room(rescorer);
    });
  }

  // Offers `best` the exact score of every entity that can be in the top k, and returns the pairs rescored in all.
  int64_t finish(Shortlist& best, Rescorer& rescorer) {
    rescore_likeliest(rescorer);
    rescore(-kInfinity, size_, rescorer);
    for (int64_t i = 0; i < size_; ++i) best.offer(order_key(lows_[i], as_bits(entities_[i])));
    return rescored_;
  }

 private:
  static constexpr int64_t kLeastGrowth = 32;

  KG_INLINE void append(Interval<Vec> score, Vec entities, uint32_t lanes) {
    const int64_t at = std::exchange(size_, size_ + __builtin_popcount(lanes));
    store(lows_ + at, compress(score.low, lanes)), store(highs_ + at, compress(score.high, lanes));
    store(entities_ + at, compress(entities, lanes));
  }

  // Appends the candidates in a part of `list`, which may be this one, that reach the threshold.
  KG_INLINE void append_reaching(const Candidates list, Range part) {
    for (int64_t i = part.begin; i < part.end; i += kLanes) {
      const Interval<Vec> score{load(list.lows_ + i), load(list.highs_ + i)};
      const uint32_t reaching = lanes_not_below(score.high, broadcast(threshold_));
      append(score, load(list.entities_ + i), reaching & lane_bits(first_lanes(part.end - i)));
    }
  }

  // Raises the threshold, and drops the candidates below it.
  __attribute__((noinline)) void prune() {
    threshold_ = std::max(threshold_, cutoff(lows_, size_, k_));
    append_reaching(*this, {0, std::exchange(size_, 0)});
  }

  __attribute__((noinline)) void make_room(Rescorer& rescorer) {
    prune();
    if (size_ > capacity_ / 2) rescore_likeliest(rescorer);
    if (size_ > capacity_ / 4 * 3) rescore(-kInfinity, size_, rescorer), prune();
    given_up_ |= size_ > capacity_ / 4 * 3 || rescored_ > 2 * capacity_ + seen_ / 16;
    if (given_up_) threshold_ = kInfinity, size_ = 0;
    prune_at_ = std::min(size_ + size_ / 2 + kLeastGrowth, capacity_);
  }

  // Rescores a few more than k candidates, those with the highest upper ends, and prunes. Their exact scores give a
  // threshold half an interval higher than their lower ends did, which spares most of the other candidates.
  void rescore_likeliest(Rescorer& rescorer) {
    const int64_t count = round_up(k_ + k_ / 4, 16);
    rescore(cutoff(highs_, size_, count), count, rescorer);
    prune();
  }

  // Narrows to the exact score about `most` of the intervals whose upper end is not below `least`.
  void rescore(float least, int64_t most, Rescorer& rescorer) {
    int64_t places[Rescorer::kMaxEntities];
    float entities[Rescorer::kMaxEntities];
    for (int64_t i = 0, count; i < size_ && most > 0; most -= count, rescored_ += count) {
      for (count = 0; i < size_ && count < Rescorer::kMaxEntities; ++i) {
        places[count] = i, entities[count] = entities_[i];
        count += !(highs_[i] < least) & (lows_[i] != highs_[i]);
      }
      const ScoreRow scores = rescorer(query_, entities, count);
      for (int64_t j = 0; j < count; ++j) lows_[places[j]] = highs_[places[j]] = scores[j];
    }
  }

  float *lows_, *highs_, *entities_;  // `entities_` holds the bits of row numbers
  int64_t capacity_, query_, k_, prune_at_, size_ = 0, seen_ = 0, rescored_ = 0;
  float threshold_ = -kInfinity;
  bool given_up_ = false;
};

constexpr int64_t kGivenUp = std::numeric_limits<int64_t>::max();

// Writes the top k of each query that is not given up. Returns each query's number of rescored pairs, or kGivenUp.
inline std::vector<int64_t> topk_by_bounds(const QuerySubset& queries, const TopK& op, int64_t k, int64_t capacity,
                                           const Resources& resources) {
  const Slice& slice = queries.slice();
  const int64_t list_floats = Candidates::floats_for(capacity);
  const Plan plan = plan_screen(slice, op.screen, resources, 4 * list_floats);
  Exclusions excluded(queries, op.exclude, plan);
  RowParts<Candidates> lists(plan);
  const Buffer<float> storage(plan.parts_per_row() * queries.size() * list_floats);
  const Buffer<float> query_norms = query_norms_for(slice, queries.rows(), resources);
  auto rescorers = scratch_per_task<Rescorer>(plan.tasks(), slice, query_norms.get());

  auto collect = [&](const Task& task, int64_t row, const auto& scores) KG_LAMBDA {
    Candidates& list = lists.at(task, row);
    if (scores.first == task.entities.begin)
      list = Candidates(&storage[(task.part * queries.size() + row) * list_floats], capacity, row, k);
    if (list.given_up()) return;
    list.add_block(scores, excluded.lanes(task, row, scores.first, scores.count), rescorers[task.index]);
  };
  sweep_codes(slice, op.screen.codes, plan, resources, collect);

  const int64_t slots = round_up(Shortlist::slots(k), 2 * cpu::kCacheLine / kKeyBytes);  // tasks share no line
  const Buffer<uint64_t> keys(plan.tasks() * slots);
  std::vector<int64_t> rescored(queries.size(), kGivenUp);
  for_each_row(plan, resources, [&](int64_t index, int64_t row) {
    Candidates list = lists.at(plan.task(0), row);
    for (int64_t part = 1; part < plan.parts_per_row(); ++part)
      list.absorb(lists.at(plan.task(part), row), rescorers[index]);
    if (list.given_up()) return;
    Shortlist best(&keys[index * slots], k);
    rescored[row] = list.finish(best, rescorers[index]);
    best.write(op, queries[row], slice.first_id, resources);
  });
  return rescored;
}

// Wide rows leave many survivors if they are random, and few if they are trained. If the choice of path depends on
// that, a few queries are screened as a trial, unless the trial itself would be a large part of the call.
inline bool screening_topk_is_faster(const Slice& slice, const TopK& op, int64_t k, int64_t capacity,
                                     const Resources& resources) {
  constexpr int64_t kTrialQueries = 7;
  // Collecting the candidates costs about k more rescored pairs.
  auto is_faster = [&](double rescored) { return screening_is_faster(slice, op.screen, rescored + k); };
  if (!is_faster(1.5 * k)) return false;
  // A list that fills up is rescored before its threshold is final, which takes about three times as many pairs.
  if (const double pairs = random_survivors(slice, k); is_faster(pairs < capacity ? pairs : 3 * pairs)) return true;
  const Costs costs(slice, op.screen);
  if (costs.screened(kTrialQueries, 0) > 0.1 * costs.exact(slice.num_queries)) return false;
  const QuerySubset trial(slice, {0, std::min(kTrialQueries, slice.num_queries)});
  std::vector<int64_t> rescored = topk_by_bounds(trial, op, k, capacity, resources);
  std::sort(rescored.begin(), rescored.end());
  return is_faster(rescored[rescored.size() / 2]);
}

// Returns false if the exact path is faster for the whole call. The exact path then overwrites any output of the trial.
inline bool screened_topk(const Slice& slice, const TopK& op, int64_t k, const Resources& resources) {
  const int64_t capacity = 8 * k + kMaxBlockEntities;  // longer lists cost more in page faults than they save
  if (!screening_topk_is_faster(slice, op, k, capacity, resources)) return false;
  const int64_t row_bytes = 6 * slice.entities.cols + resources.threads * 4 * Candidates::floats_for(capacity);
  for_each_batch(slice, row_bytes, resources, [&](const QuerySubset& queries) {
    const std::vector<int64_t> rescored = topk_by_bounds(queries, op, k, capacity, resources);
    cpu::screened_queries += queries.size() - std::count(rescored.begin(), rescored.end(), kGivenUp);
    exact_topk(QuerySubset(queries, [&](int64_t row) { return rescored[row] == kGivenUp; }), op, k, resources);
  });
  return true;
}

}  // namespace kgscore::KG_TARGET
