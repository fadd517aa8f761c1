#include "detect/commands.h"

int main(int argc, char** argv) {
  using namespace recipes::detect;
  return abreast::run_command(argc, argv,
                              {anchors_command(), train_command(), evaluate_command(),
                               predict_command(), export_command()});
}
