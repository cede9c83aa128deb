#include "mxnet/symbol.hpp"

#include <nlohmann/json.hpp>

#include "base/limits.hpp"

namespace isobit::mxnet {
namespace {

using Json = nlohmann::json;

[[noreturn]] void damaged(std::string_view reason) {
  fail("this is not an MXNet symbol, or it is damaged: {}. Export or download it again.", valid_utf8(reason));
}

/// Takes the parser's events, so that a file past a limit is refused before it is held in memory.
class SymbolReader {
 public:
  Symbol finish() && { return std::move(symbol_); }

  bool start_object(std::size_t /*size*/) { return enter(place_of_object()); }
  bool start_array(std::size_t /*size*/) { return enter(place_of_array()); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool key(std::string& text) {
    key_ = text;
    return true;
  }

  bool string(std::string& text) {
    if (place() == Place::attributes) {
      node().attributes[key_] = text;
    } else if (place() == Place::node && (key_ == "op" || key_ == "name")) {
      (key_ == "op" ? node().op : node().name) = text;
    } else {
      return other();
    }
    return count();
  }

  bool number_unsigned(std::uint64_t number) {
    if (place() != Place::entry) return other();
    // A third number is the version of a variable that training changes.
    if (numbers_ < 2) (numbers_ == 0 ? entries_->back().node : entries_->back().output) = number;
    return ++numbers_ <= 3 || other();
  }

  bool null() { return other(); }
  bool boolean(bool /*value*/) { return other(); }
  bool number_integer(std::int64_t /*value*/) { return other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return other(); }
  bool binary(Json::binary_t& /*bytes*/) { return other(); }

  static bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) {
    damaged(format("its JSON is broken at byte {}", position));
  }

 private:
  enum class Place : std::uint8_t { outside, top, nodes, node, attributes, entries, entry, unread };

  [[nodiscard]] Place place() const { return path_.back(); }
  Node& node() { return symbol_.nodes.back(); }

  Place place_of_object() {
    if (place() == Place::outside) return Place::top;
    if (place() == Place::nodes) {
      kNodeLimit.check(static_cast<double>(symbol_.nodes.size() + 1));
      symbol_.nodes.emplace_back();
      return Place::node;
    }
    // The three names are those of successive releases.
    if (place() == Place::node && (key_ == "param" || key_ == "attr" || key_ == "attrs")) return Place::attributes;
    expect_unread();
    return Place::unread;
  }

  Place place_of_array() {
    if (place() == Place::top && key_ == "nodes") return Place::nodes;
    if ((place() == Place::top && key_ == "heads") || (place() == Place::node && key_ == "inputs")) {
      entries_ = place() == Place::top ? &symbol_.heads : &node().inputs;
      return Place::entries;
    }
    if (place() == Place::entries) {
      entries_->emplace_back();
      numbers_ = 0;
      return Place::entry;
    }
    expect_unread();
    return Place::unread;
  }

  bool enter(Place inner) {
    kNestingLimit.check(static_cast<double>(path_.size()));
    path_.push_back(inner);
    return count();
  }

  bool leave() {
    if (place() == Place::entry && numbers_ < 2) damaged("an input or a head is not a pair of numbers");
    path_.pop_back();
    return true;
  }

  void expect_unread() const {
    if (place() == Place::outside) damaged("it is not a JSON object");
    if (place() != Place::top && place() != Place::node && place() != Place::unread)
      damaged(format("a value near '{}' has the wrong type", key_));
  }

  bool other() {
    expect_unread();
    return count();
  }

  bool count() {
    kEntryLimit.check(++values_);
    return true;
  }

  Symbol symbol_;
  std::vector<Place> path_{Place::outside};
  std::string key_;
  std::vector<Entry>* entries_ = nullptr;
  int numbers_ = 0;
  double values_ = 0;
};

}  // namespace

Symbol parse_symbol(std::string_view json) {
  SymbolReader reader;
  Json::sax_parse(json.begin(), json.end(), &reader);
  Symbol symbol = std::move(reader).finish();
  for (std::size_t id = 0; id < symbol.nodes.size(); ++id) {
    const Node& node = symbol.nodes[id];
    if (node.op.empty()) damaged(format("the node '{}' has no operator", node.name));
    for (const Entry& input : node.inputs) {
      if (input.node >= id) damaged(format("the node '{}' comes before one of its inputs", node.name));
    }
  }
  if (symbol.heads.empty()) damaged("it has no heads");
  for (const Entry& head : symbol.heads) {
    if (head.node >= symbol.nodes.size()) damaged("a head is no node");
  }
  return symbol;
}

}  // namespace isobit::mxnet
