! Solves -laplace(u) = f in the unit cube, by one call. The solution is quadratic along each axis,
! so elements of three nodes along an edge hold it exactly.
program solve
  use, intrinsic :: iso_c_binding
  use poisson_module
  implicit none
  integer, parameter :: lx = 3, edge = 4, side = edge * (lx - 1) + 1
  integer(c_int64_t), parameter :: nel = edge**3, nodes = side**3
  real(c_double), parameter :: jacobian = 0.5d0 / edge, weights(lx) = [1, 4, 1] / 3d0
  real(c_double), parameter :: dxt(lx, lx) = reshape([-3, 4, -1, -1, 0, 1, 1, -4, 3], [lx, lx]) / 2d0
  real(c_double), dimension(lx, lx, lx, nel) :: f, mass, u, exact
  real(c_double) :: metrics(lx, lx, lx, nel, 6), inside(0:nodes - 1), x(3), p(3)
  integer(c_int64_t) :: numbers(lx, lx, lx, nel), steps
  integer(c_int8_t), allocatable :: workspace(:)
  integer(c_size_t) :: bytes
  integer :: i, j, k, e, grid(3)

  do e = 1, nel; do k = 1, lx; do j = 1, lx; do i = 1, lx
    grid = mod((e - 1) / [1, edge, edge**2], edge) * (lx - 1) + [i, j, k] - 1
    numbers(i, j, k, e) = sum(grid * [1, side, side**2])  ! from 0
    inside(numbers(i, j, k, e)) = merge(1, 0, all(grid > 0 .and. grid < side - 1))
    x = grid / (side - 1d0)
    p = x * (1 - x)
    exact(i, j, k, e) = product(p)
    f(i, j, k, e) = 2 * sum(p * cshift(p, 1))
    mass(i, j, k, e) = product(weights([i, j, k])) * jacobian**3
  end do; end do; end do; end do
  metrics(:, :, :, :, 1:3) = spread(mass / jacobian**2, 5, 3)
  metrics(:, :, :, :, 4:6) = 0

  bytes = poisson_workspace_size(nel, nodes, c_null_ptr)
  allocate (workspace(bytes))
  if (poisson_run(f, mass, metrics, dxt, numbers, inside, u, steps, nel, nodes, &
                  workspace, bytes, c_null_ptr) /= 0) error stop 1
  if (.not. all(abs(u - exact) < 1d-13)) error stop 2
  print '(a, i0, a)', 'poisson agrees with the exact solution, after ', steps, ' iterations'
end program solve
