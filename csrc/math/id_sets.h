// Reading IdSets.
#pragma once

namespace kgscore::KG_TARGET {

struct IdList {
  const int64_t *first, *last;

  KG_INLINE int64_t size() const { return last - first; }

  // The first id that is at least `id`: std::lower_bound, for device code too.
  KG_INLINE const int64_t* from(int64_t id) const {
    const int64_t *low = first, *high = last;
    while (low < high) {
      const int64_t* middle = low + (high - low) / 2;
      if (*middle < id) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

KG_INLINE bool is_ignored(const IdSets& sets, int64_t row) { return sets.ignores && sets.ids[row] == sets.ignored_id; }

KG_INLINE IdList ids_of(const IdSets& sets, int64_t row) {
  if (sets.starts) return {sets.ids + sets.starts[row], sets.ids + sets.ends[row]};
  return sets.ids && !is_ignored(sets, row) ? IdList{sets.ids + row, sets.ids + row + 1} : IdList{nullptr, nullptr};
}

// Calls visit(id - first) for each of the row's ids in [first, first + count).
template <class Visit>
KG_INLINE void for_each_id(const IdSets& sets, int64_t row, int64_t first, int64_t count, Visit visit) {
  const IdList list = ids_of(sets, row);
  for (const int64_t* id = list.from(first); id != list.last && *id < first + count; ++id) visit(*id - first);
}

// Whether this row's set lies inside `ids` and ascends within [0, limit), as the kernels assume. It checks every
// `step`-th id from `offset` on, so that several threads can share a row.
KG_INLINE bool well_formed(const IdSets& sets, int64_t row, int offset, int step) {
  if (sets.starts && (sets.starts[row] < 0 || sets.starts[row] > sets.ends[row] || sets.ends[row] > sets.num_ids))
    return false;
  const IdList list = ids_of(sets, row);
  for (int64_t i = offset; i < list.size(); i += step) {
    if (list.first[i] <= (i ? list.first[i - 1] : -1) || list.first[i] >= sets.limit) return false;
  }
  return true;
}

}  // namespace kgscore::KG_TARGET
