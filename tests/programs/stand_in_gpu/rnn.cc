// cuDNN's LSTM and GRU of one layer and one direction, as Keras calls them (cudnn_rnn_ops.cc, cuda_dnn.cc).

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "stand_in.h"

namespace {

using Numbers = std::vector<double>;

template <class Visitor>
void WithElements(const tf::Tensor& tensor, Visitor visit) {
  switch (tensor.dtype()) {
    case tf::DT_HALF: return visit(static_cast<Eigen::half*>(tensor.data()));
    case tf::DT_BFLOAT16: return visit(static_cast<Eigen::bfloat16*>(tensor.data()));
    case tf::DT_FLOAT: return visit(static_cast<float*>(tensor.data()));
    default: return visit(static_cast<double*>(tensor.data()));
  }
}

Numbers Read(const tf::Tensor& tensor) {
  Numbers numbers(tensor.NumElements());
  WithElements(tensor, [&](auto* element) {
    for (double& number : numbers) number = static_cast<double>(*element++);
  });
  return numbers;
}

void Write(tf::OpKernelContext* context, int index, const tf::TensorShape& shape, const Numbers& numbers) {
  tf::Tensor* tensor;
  OP_REQUIRES_OK(context, context->allocate_output(index, shape, &tensor));
  WithElements(*tensor, [&](auto* element) {
    for (double number : numbers) *element++ = static_cast<std::decay_t<decltype(*element)>>(number);
  });
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Where, in `params`, the gates' weights for the input or for the state are: a row for each unit of each gate.
struct Projection {
  int64_t weights, biases, width, height;

  __attribute__((optimize("O2"))) void Apply(const double* params, const double* x, double* y) const {
    for (int64_t row = 0; row < height; ++row) {
      double sum = params[biases + row];
      for (int64_t column = 0; column < width; ++column) sum += params[weights + row * width + column] * x[column];
      y[row] = sum;
    }
  }

  __attribute__((optimize("O2"))) void AddGradients(const double* params, const double* x, const double* dy,
                                                    double* dparams, double* dx) const {
    for (int64_t row = 0; row < height; ++row) {
      dparams[biases + row] += dy[row];
      for (int64_t column = 0; column < width; ++column) {
        dparams[weights + row * width + column] += dy[row] * x[column];
        dx[column] += dy[row] * params[weights + row * width + column];
      }
    }
  }
};

// The first five inputs, which the op and its gradient share.
struct Sequences {
  int64_t rows, steps, width, units, saved;  // `saved` numbers go to the gradient for each row and step
  bool time_major;
  const int32_t* lengths;
  Projection of_input, of_state;
  Numbers x, h, c, params;

  int64_t At(int64_t row, int64_t step) const { return time_major ? step * rows + row : row * steps + step; }
  int64_t SavedAt(int64_t row, int64_t step) const { return (step * rows + row) * saved; }
  int64_t ReserveBytes() const { return steps * rows * saved * sizeof(double); }
  tf::TensorShape OutputShape() const {
    return time_major ? tf::TensorShape{steps, rows, units} : tf::TensorShape{rows, steps, units};
  }
};

class Recurrent : public tf::OpKernel {
 protected:
  explicit Recurrent(tf::OpKernelConstruction* node) : OpKernel(node) {
    const auto& attributes = def().attr();
    is_lstm_ = attributes.at("rnn_mode").s() == "lstm";
    time_major_ = attributes.at("time_major").b();
    OP_REQUIRES(node,
                (is_lstm_ || attributes.at("rnn_mode").s() == "gru") &&
                    attributes.at("input_mode").s() == "linear_input" &&
                    attributes.at("direction").s() == "unidirectional" && !attributes.at("dropout").f() &&
                    !attributes.at("num_proj").i(),
                absl::UnimplementedError("The stand-in has only the LSTM and the GRU that Keras asks for."));
  }

  absl::Status Prepare(tf::OpKernelContext* context, Sequences& all) const {
    const tf::Tensor &x = context->input(0), &h = context->input(1), &c = context->input(2);
    const tf::Tensor &params = context->input(3), &lengths = context->input(4);
    if (x.dims() != 3) return absl::InvalidArgumentError("RNN input must be a 3-D vector.");
    if (h.dims() != 3) return absl::InvalidArgumentError("RNN input_h must be a 3-D vector.");
    const int row_axis = time_major_, gates = is_lstm_ ? 4 : 3;
    all = {x.dim_size(row_axis), x.dim_size(!row_axis), x.dim_size(2), h.dim_size(2), (gates + 1) * h.dim_size(2),
           time_major_, static_cast<int32_t*>(lengths.data())};
    if (h.dim_size(row_axis) != all.rows) return absl::InvalidArgumentError("Invalid input_h shape.");
    if (is_lstm_ && c.shape() != h.shape()) {
      return absl::InvalidArgumentError("input_h and input_c must have the same shape w/o projection.");
    }
    if (h.dim_size(!row_axis) != 1) return absl::UnimplementedError("The stand-in's RNN has only one layer.");
    if (all.steps == 0) return absl::InvalidArgumentError("max_seq_length <= 0");
    if (all.rows == 0) return BadParameter("no rows");
    if (lengths.NumElements() != all.rows) return BadParameter("not one length for each row");
    for (int64_t row = 0; row < all.rows; ++row) {
      if (all.lengths[row] < 1 || all.lengths[row] > all.steps) return BadParameter("a length is out of range");
    }
    const int64_t height = gates * all.units, weights = height * (all.width + all.units);
    if (params.NumElements() != weights + 2 * height) return BadParameter("params has the wrong size");
    all.of_input = {0, weights, all.width, height};
    all.of_state = {height * all.width, weights + height, all.units, height};
    all.x = Read(x), all.h = Read(h), all.params = Read(params);
    if (is_lstm_) all.c = Read(c);
    CountCopy(kHost, GpuOf(context), lengths.TotalBytes());
    return absl::OkStatus();
  }

  // A GRU has an unwritten scalar in its place.
  void WriteCell(tf::OpKernelContext* context, const Numbers& cell) const {
    is_lstm_ ? Write(context, 2, context->input(2).shape(), cell) : Write(context, 2, {}, {NAN});
  }

  static absl::Status BadParameter(const std::string& why) {
    return absl::UnknownError("CUDNN_STATUS_BAD_PARAM: " + why);
  }

  bool is_lstm_, time_major_;
};

// The reserve space holds, as bytes and by step, an LSTM's gates i, f, g, o and its cell, or a GRU's gates r, z, n
// and the state's part of n.
class RecurrentForward : public Recurrent {
 public:
  explicit RecurrentForward(tf::OpKernelConstruction* node) : Recurrent(node) {}

  void Compute(tf::OpKernelContext* context) override {
    Sequences all;
    OP_REQUIRES_OK(context, Prepare(context, all));
    const int64_t units = all.units;
    Numbers y(all.rows * all.steps * units), reserve(all.rows * all.steps * all.saved);
    Numbers of_input(all.of_input.height), of_state(all.of_state.height);
    for (int64_t row = 0; row < all.rows; ++row) {
      double* h = &all.h[row * units];
      for (int64_t step = 0; step < all.lengths[row]; ++step) {
        all.of_input.Apply(all.params.data(), &all.x[all.At(row, step) * all.width], of_input.data());
        all.of_state.Apply(all.params.data(), h, of_state.data());
        for (int64_t unit = 0; unit < units; ++unit) {
          const double *a = &of_input[unit], *b = &of_state[unit];
          double* saved = &reserve[all.SavedAt(row, step) + unit];
          auto sum = [&](int gate) { return a[gate * units] + b[gate * units]; };
          if (is_lstm_) {
            const double i = saved[0] = Sigmoid(sum(0)), f = saved[units] = Sigmoid(sum(1));
            const double g = saved[2 * units] = std::tanh(sum(2)), o = saved[3 * units] = Sigmoid(sum(3));
            double& c = all.c[row * units + unit];
            c = saved[4 * units] = f * c + i * g;
            h[unit] = o * std::tanh(c);
          } else {
            const double r = saved[0] = Sigmoid(sum(0)), z = saved[units] = Sigmoid(sum(1));
            const double n = saved[2 * units] = std::tanh(a[2 * units] + r * b[2 * units]);
            saved[3 * units] = b[2 * units];
            h[unit] = z * h[unit] + (1 - z) * n;
          }
        }
        std::copy_n(h, units, &y[all.At(row, step) * units]);
      }
    }
    Write(context, 0, all.OutputShape(), y);
    Write(context, 1, context->input(1).shape(), all.h);
    WriteCell(context, all.c);
    tf::Tensor* opaque;
    if (def().attr().at("is_training").b()) {
      OP_REQUIRES_OK(context,
                     context->allocate_output(3, {all.ReserveBytes() / tf::DataTypeSize(input_type(0))}, &opaque));
      std::memcpy(opaque->data(), reserve.data(), all.ReserveBytes());
    } else {
      Write(context, 3, {}, {NAN});
    }
    OP_REQUIRES_OK(context, context->allocate_output(4, {}, &opaque));
  }
};

class RecurrentGradient : public Recurrent {
 public:
  explicit RecurrentGradient(tf::OpKernelConstruction* node) : Recurrent(node) {}

  void Compute(tf::OpKernelContext* context) override {
    enum { kY = 5, kH, kC, kDy, kDh, kDc, kReserve };
    Sequences all;
    OP_REQUIRES_OK(context, Prepare(context, all));
    for (int index = kY; index < kReserve; ++index) {
      const tf::TensorShape wanted = index == kY || index == kDy ? all.OutputShape() : context->input(1).shape();
      OP_REQUIRES(context, context->input(index).shape() == wanted || (!is_lstm_ && (index == kC || index == kDc)),
                  absl::InvalidArgumentError("Invalid shape of input " + std::to_string(index)));
    }
    OP_REQUIRES(context, context->input(kReserve).TotalBytes() == all.ReserveBytes(),
                BadParameter("reserve_space has the wrong size"));
    const int64_t units = all.units;
    const Numbers y = Read(context->input(kY)), dy = Read(context->input(kDy));
    Numbers reserve(all.rows * all.steps * all.saved);
    std::memcpy(reserve.data(), context->input(kReserve).data(), all.ReserveBytes());
    Numbers dx(all.x.size()), dparams(all.params.size());
    Numbers dh = Read(context->input(kDh)), dc = Read(context->input(kDc));
    Numbers of_input(all.of_input.height), of_state(all.of_state.height);
    for (int64_t row = 0; row < all.rows; ++row) {
      for (int64_t step = all.lengths[row] - 1; step >= 0; --step) {
        const int64_t at = all.At(row, step);
        const double* h = step ? &y[all.At(row, step - 1) * units] : &all.h[row * units];
        for (int64_t unit = 0; unit < units; ++unit) {
          const int64_t state = row * units + unit;
          const double *saved = &reserve[all.SavedAt(row, step) + unit], total = dh[state] + dy[at * units + unit];
          double *a = &of_input[unit], *b = &of_state[unit];
          if (is_lstm_) {
            const double i = saved[0], f = saved[units], g = saved[2 * units], o = saved[3 * units];
            const double before = step ? reserve[all.SavedAt(row, step - 1) + 4 * units + unit] : all.c[state];
            const double squashed = std::tanh(saved[4 * units]);
            const double cell = dc[state] + total * o * (1 - squashed * squashed);
            a[0] = b[0] = cell * g * i * (1 - i);
            a[units] = b[units] = cell * before * f * (1 - f);
            a[2 * units] = b[2 * units] = cell * i * (1 - g * g);
            a[3 * units] = b[3 * units] = total * squashed * o * (1 - o);
            dc[state] = cell * f;
            dh[state] = 0;
          } else {
            const double r = saved[0], z = saved[units], n = saved[2 * units];
            const double candidate = total * (1 - z) * (1 - n * n);
            a[0] = b[0] = candidate * saved[3 * units] * r * (1 - r);
            a[units] = b[units] = total * (h[unit] - n) * z * (1 - z);
            a[2 * units] = candidate;
            b[2 * units] = candidate * r;
            dh[state] = total * z;
          }
        }
        const double* params = all.params.data();
        all.of_input.AddGradients(params, &all.x[at * all.width], of_input.data(), dparams.data(), &dx[at * all.width]);
        all.of_state.AddGradients(params, h, of_state.data(), dparams.data(), &dh[row * units]);
      }
    }
    Write(context, 0, context->input(0).shape(), dx);
    Write(context, 1, context->input(1).shape(), dh);
    WriteCell(context, dc);
    Write(context, 3, context->input(3).shape(), dparams);
  }
};

const bool kRecurrent = Imitate<RecurrentForward>({"CudnnRNNV3"}) && Imitate<RecurrentGradient>({"CudnnRNNBackpropV3"});

}  // namespace
